#pragma once

#include <compare>
#include <optional>
#include <vector>

#include "core/basics.hpp"

namespace stillframe {

using Dims = std::vector<int64_t>;

/// A rectangular part of a tensor. A scalar's box has no dimensions and one element.
struct Box {
  Dims offset;
  Dims size;

  auto operator<=>(const Box&) const = default;
  STILLFRAME_FIELDS(offset, size)
};

int64_t volume(const Dims& shape);
Box whole(const Dims& shape);
Dims row_major_strides(const Dims& shape);
std::optional<Box> intersect(const Box& a, const Box& b);
bool fits_in(const Box& box, const Dims& shape);

/// `box` as seen from `origin`.
Box relative_to(Box box, const Dims& origin);
/// The inverse of `relative_to`.
Box shifted_by(Box box, const Dims& origin);
/// The position of an element in memory laid out with `strides`.
int64_t position(const Dims& index, const Dims& strides);

/// Cuts the row-major elements [begin, end) of `shape` into boxes, in order. Each is contiguous.
std::vector<Box> boxes_of_range(const Dims& shape, int64_t begin, int64_t end);
/// Cuts `box` into row-major consecutive boxes of at most `max_elements`.
std::vector<Box> split(const Box& box, int64_t max_elements);

/// Whether `boxes` cover every element of `shape` exactly once. Linear in the number of boxes.
bool tiles(const std::vector<const Box*>& boxes, const Dims& shape);

}  // namespace stillframe
