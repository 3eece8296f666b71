#pragma once

#include <string>

#include "core/basics.hpp"

namespace stillframe {

/// XXH3-128.
struct Hash {
  uint64_t high = 0;
  uint64_t low = 0;

  bool operator==(const Hash&) const = default;
  std::string hex() const;
  STILLFRAME_FIELDS(high, low)
};

Hash hash_of(Bytes bytes);

}  // namespace stillframe
