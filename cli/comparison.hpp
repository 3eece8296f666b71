#pragma once

#include "storage/checkpoint.hpp"

namespace stillframe {

struct NonFinite {
  int64_t nans = 0;
  int64_t infinities = 0;
  /// The row-major position of the first of them.
  int64_t first = INT64_MAX;
};

/// One tensor in two checkpoints. A side that is null is not read; two sides have one shape.
struct Comparison {
  std::array<const Entry*, 2> holders{};
  int64_t changed = 0;
  /// These pass over elements that are not finite on both sides.
  double largest_change = 0;
  double squared_change = 0;
  double squared_before = 0;
  std::array<NonFinite, 2> non_finite;

  void merge(const Comparison& part);
};

/// Fills in the figures, in bounded memory.
void compare(const std::array<Checkpoint*, 2>& checkpoints, std::vector<Comparison>& comparisons);

/// Whether elements of the two can be compared one by one.
bool are_comparable(const Entry& before, const Entry& after);

}  // namespace stillframe
