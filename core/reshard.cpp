#include "core/reshard.hpp"

#include <algorithm>
#include <numeric>

namespace stillframe {
namespace {

Dims to_file_order(const Dims& dims, const std::vector<size_t>& order) {
  Dims result = dims;
  for (size_t d = 0; d < order.size(); ++d) result[d] = dims[order[d]];
  return result;
}

Dims from_file_order(const Dims& dims, const std::vector<size_t>& order) {
  Dims result = dims;
  for (size_t d = 0; d < order.size(); ++d) result[order[d]] = dims[d];
  return result;
}

Dims strides_in_file(const Read& read) {
  return read.strides.empty() ? row_major_strides(read.chunk->box.size) : read.strides;
}

// The chunk's dimensions from slowest to fastest in the file, if its elements lie there without gaps or repeats.
std::optional<std::vector<size_t>> dense_order(const Read& read) {
  std::vector<size_t> order(read.strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t d) { return read.strides[d]; });
  int64_t expected = 1;
  for (size_t i = order.size(); i > 0; --i) {
    const int64_t size = read.chunk->box.size[order[i - 1]];
    if (size != 1 && read.strides[order[i - 1]] != expected) return std::nullopt;
    expected *= size;
  }
  return order;
}

}  // namespace

std::vector<Read> plan_reads(const std::vector<Wanted>& wanted) {
  std::vector<Read> reads;
  for (const Wanted& one : wanted) {
    for (const Chunk& chunk : one.entry->chunks) {
      if (auto overlap = intersect(one.box, chunk.box))
        reads.push_back({&one, &chunk, std::move(*overlap), chunk.offset, {}});
    }
  }
  return reads;
}

std::pair<uint64_t, uint64_t> byte_range(const Read& read) {
  const Dims strides = strides_in_file(read);
  const int64_t first = position(read.overlap.offset, strides) - position(read.chunk->box.offset, strides);
  int64_t last = first;
  for (size_t d = 0; d < strides.size(); ++d) last += (read.overlap.size[d] - 1) * strides[d];
  const int64_t item_bytes = read.wanted->entry->item_bytes;
  return {read.offset + (first * item_bytes), read.offset + ((last + 1) * item_bytes)};
}

bool can_deliver_in_parts(const Read& read) { return dense_order(read).has_value(); }

void deliver(const Read& read, uint64_t begin, uint64_t end, const char* data, Destination& destination) {
  const Entry& entry = *read.wanted->entry;
  const Box& stored = read.chunk->box;
  HostView view{nullptr, strides_in_file(read), entry.dtype, entry.item_bytes};
  const auto hand_over = [&](const Box& part) {
    const int64_t element = position(part.offset, view.strides) - position(stored.offset, view.strides);
    view.data = data + (read.offset + (element * entry.item_bytes) - begin);
    destination.write(read.wanted->target, relative_to(part, read.wanted->box.offset), view);
  };
  const auto elements_before = [&](uint64_t byte) {
    const uint64_t bytes = round_up(byte - std::min(byte, read.offset), entry.item_bytes);
    return std::min(static_cast<int64_t>(bytes) / entry.item_bytes, volume(stored.size));
  };
  const int64_t first = elements_before(begin);
  const int64_t last = elements_before(end);
  const auto order = dense_order(read);
  if (!order || last - first == volume(stored.size)) {
    hand_over(read.overlap);
    return;
  }
  for (const Box& box : boxes_of_range(to_file_order(stored.size, *order), first, last)) {
    const Box present{from_file_order(box.offset, *order), from_file_order(box.size, *order)};
    if (const auto part = intersect(shifted_by(present, stored.offset), read.overlap)) hand_over(*part);
  }
}

}  // namespace stillframe
