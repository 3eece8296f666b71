#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <random>

#include "core/description.hpp"
#include "core/error.hpp"

namespace stillframe {

inline auto fails_with(const std::string& pattern) {
  return testing::ThrowsMessage<Error>(testing::ContainsRegex(pattern));
}

class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}

  int64_t between(int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(engine_); }

  Dims shape() {
    Dims dims(between(0, 4));
    for (int64_t& dim : dims) dim = between(1, 6);
    return dims;
  }

  /// Boxes that cover `box` exactly once.
  std::vector<Box> partition(const Box& box, int depth = 3) {
    if (box.size.empty() || depth == 0) return {box};
    const int64_t dim = between(0, std::ssize(box.size) - 1);
    if (box.size[dim] == 1) return {box};
    Box low = box;
    Box high = box;
    low.size[dim] = between(1, box.size[dim] - 1);
    high.offset[dim] += low.size[dim];
    high.size[dim] -= low.size[dim];
    std::vector<Box> boxes = partition(low, depth - 1);
    for (Box& part : partition(high, depth - 1)) boxes.push_back(std::move(part));
    return boxes;
  }

 private:
  std::mt19937 engine_;
};

/// The memory positions of a box's elements, in row-major order.
inline Dims positions_of(const Box& box, const Dims& strides) {
  Dims positions{position(box.offset, strides)};
  for (size_t d = 0; d < box.size.size(); ++d) {
    Dims longer;
    for (const int64_t start : positions) {
      for (int64_t i = 0; i < box.size[d]; ++i) longer.push_back(start + (i * strides[d]));
    }
    positions = std::move(longer);
  }
  return positions;
}

inline Described tensor_named(const std::string& name, const Dims& shape, const Box& box) {
  Described described{{.dtype = "int64", .item_bytes = 8, .shape = shape, .chunks = {{box}}}};
  append_key(described.entry, {name});
  return described;
}

struct TemporaryFolder : Immovable {
  std::filesystem::path path = std::filesystem::temp_directory_path() / ("stillframe-" + random_id());

  TemporaryFolder() { std::filesystem::create_directories(path); }
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
};

}  // namespace stillframe
