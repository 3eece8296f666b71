#include "core/reshard.hpp"

#include <algorithm>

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
  if (read.order.empty()) return row_major_strides(read.chunk->box.size);
  return from_file_order(row_major_strides(to_file_order(read.chunk->box.size, read.order)), read.order);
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
  if (last - first == volume(stored.size)) {
    hand_over(read.overlap);
    return;
  }
  for (const Box& box : boxes_of_range(to_file_order(stored.size, read.order), first, last)) {
    const Box present{from_file_order(box.offset, read.order), from_file_order(box.size, read.order)};
    if (const auto part = intersect(shifted_by(present, stored.offset), read.overlap)) hand_over(*part);
  }
}

}  // namespace stillframe
