#pragma once

#include <string>
#include <vector>

#include "core/box.hpp"

namespace stillframe {

/// What it means when several ranks hold the same box of the same name.
enum class Sharing : uint8_t {
  replicated,  ///< They must be equal, and one rank writes them.
  exclusive,   ///< No other rank is expected to hold it.
  may_differ,  ///< Every rank writes its own. The lowest rank's stands for the name.
};

/// A box that a rank holds, and where its row-major bytes are if that rank wrote them.
struct Chunk {
  static constexpr int32_t kNotWritten = -1;

  Box box;
  int32_t file = kNotWritten;
  uint64_t offset = 0;
  bool fingerprinted = false;

  bool written() const { return file != kNotWritten; }
  STILLFRAME_FIELDS(box, file, offset, fingerprinted)
};

/// A named global tensor, or a pickled Python value seen as a vector of bytes.
struct Entry {
  std::string name;
  /// The length of each dot-separated key in `name`; negative where the key is a list index.
  std::vector<int32_t> path;
  /// torch's name, such as "bfloat16". Empty for a value.
  std::string dtype;
  int64_t item_bytes = 1;
  Dims shape;
  Sharing sharing = Sharing::replicated;
  bool on_accelerator = false;
  /// How the tensor was distributed, in the words of the adapter that described it.
  std::string placement;
  /// For a tied name, the entry that holds the bytes.
  std::string alias_of;
  std::vector<Chunk> chunks;

  bool is_value() const { return dtype.empty(); }
  uint64_t bytes_of(const Box& box) const { return volume(box.size) * item_bytes; }
  STILLFRAME_FIELDS(name, path, dtype, item_bytes, shape, sharing, on_accelerator, placement, alias_of, chunks)
};

/// What one rank holds, and how the part that it writes is laid out in files.
struct Plan {
  std::vector<Entry> entries;
  std::vector<uint64_t> file_bytes;

  uint64_t total_bytes() const;
  STILLFRAME_FIELDS(entries, file_bytes)
};

/// One step of an entry's path through nested containers.
struct Key {
  std::string_view text;
  bool is_index = false;
};

void append_key(Entry& entry, Key key);
std::vector<Key> keys_of(const Entry& entry);

constexpr size_t kMaxDimensions = 64;
constexpr size_t kMaxPathKeys = 128;
constexpr uint64_t kMaxTensorBytes = uint64_t{1} << 50;

/// Throws Damage unless an entry from a file is safe to compute with.
void validate(const Entry& entry);

}  // namespace stillframe
