#include "core/box.hpp"

#include <algorithm>
#include <numeric>

namespace stillframe {
namespace {

constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;

// A box's indicator function is a product of one interval per dimension. Giving each coordinate a
// pseudo-random weight turns "the indicators add up to the whole" into one sum modulo a prime.
uint64_t signature(const Box& box) {
  uint64_t product = 1;
  for (size_t d = 0; d < box.size.size(); ++d) {
    const uint64_t low = mix(d, box.offset[d]) % kPrime;
    const uint64_t high = mix(d, box.offset[d] + box.size[d]) % kPrime;
    product = static_cast<uint64_t>(static_cast<__uint128_t>(product) * (high + kPrime - low) % kPrime);
  }
  return product;
}

// The largest contiguous box that starts at row-major element `begin` and has at most `limit`.
Box largest_box_at(const Dims& shape, const Dims& strides, int64_t begin, int64_t limit) {
  Box box{Dims(shape.size(), 0), shape};
  for (size_t d = 0; d < shape.size(); ++d) {
    box.offset[d] = begin / strides[d] % shape[d];
    if (begin % strides[d] == 0 && strides[d] <= limit) {
      box.size[d] = std::min(limit / strides[d], shape[d] - box.offset[d]);
      break;
    }
    box.size[d] = 1;
  }
  return box;
}

std::vector<Box> cut_range(const Dims& shape, int64_t begin, int64_t end, int64_t limit) {
  const Dims strides = row_major_strides(shape);
  std::vector<Box> boxes;
  while (begin < end) {
    boxes.push_back(largest_box_at(shape, strides, begin, std::min(limit, end - begin)));
    begin += volume(boxes.back().size);
  }
  return boxes;
}

}  // namespace

int64_t volume(const Dims& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

Box whole(const Dims& shape) { return {Dims(shape.size(), 0), shape}; }

Dims row_major_strides(const Dims& shape) {
  Dims strides(shape.size(), 1);
  for (size_t d = shape.size(); d > 1; --d) strides[d - 2] = strides[d - 1] * shape[d - 1];
  return strides;
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  Box common = a;
  for (size_t d = 0; d < a.size.size(); ++d) {
    common.offset[d] = std::max(a.offset[d], b.offset[d]);
    common.size[d] = std::min(a.offset[d] + a.size[d], b.offset[d] + b.size[d]) - common.offset[d];
    if (common.size[d] <= 0) return std::nullopt;
  }
  return common;
}

bool fits_in(const Box& box, const Dims& shape) {
  if (box.offset.size() != shape.size() || box.size.size() != shape.size()) return false;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (box.offset[d] < 0 || box.size[d] < 0 || box.size[d] > shape[d] - box.offset[d]) return false;
  }
  return true;
}

Box relative_to(Box box, const Dims& origin) {
  for (size_t d = 0; d < origin.size(); ++d) box.offset[d] -= origin[d];
  return box;
}

Box shifted_by(Box box, const Dims& origin) {
  for (size_t d = 0; d < origin.size(); ++d) box.offset[d] += origin[d];
  return box;
}

int64_t position(const Dims& index, const Dims& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), int64_t{0});
}

std::vector<Box> boxes_of_range(const Dims& shape, int64_t begin, int64_t end) {
  return cut_range(shape, begin, end, end - begin);
}

std::vector<Box> split(const Box& box, int64_t max_elements) {
  std::vector<Box> parts = cut_range(box.size, 0, volume(box.size), max_elements);
  for (Box& part : parts) part = shifted_by(std::move(part), box.offset);
  return parts;
}

bool tiles(const std::vector<const Box*>& boxes, const Dims& shape) {
  uint64_t sum = 0;
  for (const Box* box : boxes) {
    if (!fits_in(*box, shape)) return false;
    sum = (sum + signature(*box)) % kPrime;
  }
  return sum == signature(whole(shape));
}

}  // namespace stillframe
