#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>

/// Lists a struct's members in the order in which they are serialised.
#define STILLFRAME_FIELDS(...)                    \
  auto fields() { return std::tie(__VA_ARGS__); } \
  auto fields() const { return std::tie(__VA_ARGS__); }

namespace stillframe {

using Bytes = std::span<const char>;

constexpr uint64_t kMiB = uint64_t{1} << 20;
constexpr uint64_t kGiB = uint64_t{1} << 30;
/// What O_DIRECT asks of addresses, offsets and lengths.
constexpr uint64_t kPageBytes = 4096;

constexpr uint64_t round_up(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

constexpr uint64_t little_endian(Bytes bytes) {
  uint64_t value = 0;
  for (size_t i = bytes.size(); i > 0; --i) value = (value << 8) | static_cast<uint8_t>(bytes[i - 1]);
  return value;
}

/// Folds `value` into `seed`. For ids and sampling; file contents use XXH3.
constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t x = (seed * 0x9e3779b97f4a7c15ULL) + value + 1;
  x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93ULL;
  x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93ULL;
  return x ^ (x >> 32);
}

/// A base for classes that own a resource or that others point to.
class Immovable {
 public:
  Immovable(const Immovable&) = delete;
  Immovable(Immovable&&) = delete;
  Immovable& operator=(const Immovable&) = delete;
  Immovable& operator=(Immovable&&) = delete;

 protected:
  Immovable() = default;
  ~Immovable() = default;
};

}  // namespace stillframe
