#pragma once

#include "storage/index.hpp"
#include "storage/manifest.hpp"

namespace stillframe {

/// What a checkpoint of any format holds, and in which files.
struct Contents {
  Catalog catalog;
  /// What the catalog's file numbers refer to.
  std::vector<DataFile> files;
  /// For DCP, the length of the archive that starts at (file, offset).
  std::map<std::pair<int32_t, uint64_t>, uint64_t> archive_bytes;
  /// For `torch.save`, the strides of the entries that are not row-major.
  std::unordered_map<std::string, Dims> strides;
};

/// Merges indexes that `index_of` gives, on up to `threads` threads. Names that start with a non-empty
/// `passed_over` are left out.
Contents merge_indexes(const std::string& save_id, size_t ranks, size_t threads,
                       const std::function<RankIndex(size_t rank)>& index_of, const std::string& passed_over = "");
Contents read_all_ranks(const Store& store, const std::string& folder, const Manifest& manifest,
                        const std::string& passed_over);
/// Every name but other ranks' own, with only the chunks that `rank` held. It parses no other rank's index.
Contents read_one_rank(const Store& store, const std::string& folder, const Manifest& manifest, size_t rank);

}  // namespace stillframe
