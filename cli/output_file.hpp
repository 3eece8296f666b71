#pragma once

#include "cli/terminal.hpp"
#include "storage/checkpoint.hpp"

namespace stillframe {

/// An entry as it is to be exported.
struct Exported {
  struct OwnKey {
    std::string text;
    bool is_index = false;
  };

  std::string name;
  /// Its keys below the exported part, or for a whole checkpoint, all of them.
  std::vector<OwnKey> keys;
  /// Tied names have the same one.
  const Entry* holder = nullptr;
  std::string dtype;
  int64_t item_bytes = 1;
  /// For safetensors, which has no ties: the name that stands for this one, if it gets no bytes of its own.
  std::string same_as;
  /// Only for a value.
  std::string pickle;

  uint64_t bytes() const { return volume(holder->shape) * item_bytes; }
};

/// A file that is described before it is written: text, and tensors that are still in the checkpoint.
class OutputFile {
 public:
  explicit OutputFile(std::string name) : name_(std::move(name)) {}

  const std::string& name() const { return name_; }
  uint64_t bytes() const { return bytes_; }

  OutputFile& add(std::string text);
  /// The file's size so far must be a multiple of the tensor's item size.
  OutputFile& add(const Exported& tensor);
  /// Holds two stretches of the file in memory: one is read while the other is written.
  void write(Checkpoint& checkpoint, Store& store, const std::string& path, Progress& progress) const;

 private:
  struct Piece {
    uint64_t offset = 0;
    uint64_t end = 0;
    std::string text;
    const Exported* tensor = nullptr;
  };

  void fill(Checkpoint& checkpoint, uint64_t begin, std::span<char> stretch) const;

  std::string name_;
  std::vector<Piece> pieces_;
  uint64_t bytes_ = 0;
};

/// Each tensor once. Tied names and Python values go into the header's metadata.
OutputFile safetensors_file(std::string name, const std::vector<const Exported*>& items);
/// Nested dicts and lists by the items' keys, as `torch.save` would write them.
OutputFile torch_file(std::string name, const std::vector<const Exported*>& items);

}  // namespace stillframe
