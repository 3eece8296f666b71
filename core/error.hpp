#pragma once

#include <stdexcept>

#include "core/text.hpp"

namespace stillframe {

/// Any failure that a user should read. Python sees it as CheckpointError.
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(const Parts&... parts) : std::runtime_error(concat(parts...)) {}
};

/// A wrong hash, or a missing, short or malformed file. An I/O error is not damage.
class Damage : public Error {
 public:
  using Error::Error;
};

/// The storage failed. The same operation may succeed later.
class IoError : public Error {
 public:
  using Error::Error;
};

}  // namespace stillframe
