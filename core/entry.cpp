#include "core/entry.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/error.hpp"

namespace stillframe {
namespace {

bool has_sane_size(const Entry& entry) {
  if (entry.shape.size() > kMaxDimensions || entry.item_bytes < 1 || entry.item_bytes > 16) return false;
  auto bytes = static_cast<uint64_t>(entry.item_bytes);
  for (const int64_t dim : entry.shape) {
    if (dim < 0 || static_cast<uint64_t>(dim) > kMaxTensorBytes / bytes) return false;
    bytes *= std::max<int64_t>(dim, 1);
  }
  return !entry.is_value() || (entry.shape.size() == 1 && entry.item_bytes == 1);
}

bool has_sane_path(const Entry& entry) {
  int64_t length = -1;
  for (const int64_t key : entry.path) length += std::abs(key) + 1;
  if (length != std::ssize(entry.name) || entry.path.size() > kMaxPathKeys) return false;
  return std::ranges::all_of(keys_of(entry), [](Key key) { return !key.is_index || parse_count(key.text); });
}

}  // namespace

uint64_t Plan::total_bytes() const { return std::accumulate(file_bytes.begin(), file_bytes.end(), uint64_t{0}); }

void append_key(Entry& entry, Key key) {
  if (!entry.path.empty()) entry.name += '.';
  entry.name += key.text;
  const auto length = static_cast<int32_t>(key.text.size());
  entry.path.push_back(key.is_index ? -length : length);
}

std::vector<Key> keys_of(const Entry& entry) {
  std::vector<Key> keys;
  keys.reserve(entry.path.size());
  size_t start = 0;
  for (const int32_t length : entry.path) {
    keys.push_back({std::string_view(entry.name).substr(start, std::abs(length)), length < 0});
    start += std::abs(length) + 1;
  }
  return keys;
}

void validate(const Entry& entry) {
  const auto inside = [&](const Chunk& chunk) { return fits_in(chunk.box, entry.shape); };
  if (!has_sane_size(entry) || !has_sane_path(entry) || entry.sharing > Sharing::may_differ ||
      !std::ranges::all_of(entry.chunks, inside)) {
    throw Damage("the record of '", entry.name, "' is malformed");
  }
}

}  // namespace stillframe
