#pragma once

#include "storage/contents.hpp"

/// Reads the tensors of safetensors and `torch.save` files, which hold each tensor whole.
namespace stillframe {

/// What one file holds. Its chunks are in file 0.
struct FileTensors {
  std::vector<Entry> entries;
  std::unordered_map<std::string, Dims> strides;
};

/// These throw Damage for a malformed file, and Error for one that they cannot read.
FileTensors parse_safetensors(const Reader& file);
/// Finds the tensors in nested dicts and lists, and passes over everything else. It runs no code.
FileTensors parse_torch_save(const Reader& file);

struct WeightFiles {
  Contents contents;
  bool is_safetensors = true;
};

/// `path` is one file, or a folder with these `names` in the manner of Hugging Face.
WeightFiles read_weight_files(const Store& store, const std::string& path, const std::vector<std::string>& names);

}  // namespace stillframe
