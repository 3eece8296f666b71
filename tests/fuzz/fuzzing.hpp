#pragma once

#include <cstdint>
#include <string_view>

#include "core/error.hpp"

namespace stillframe {

/// A parser may refuse its input with an Error. Anything else is a finding.
template <class Parse>
int fuzz(const uint8_t* data, size_t size, const Parse& parse) {
  try {
    parse(std::string_view(reinterpret_cast<const char*>(data), size));
  } catch (const Error&) {
    return 0;
  }
  return 0;
}

}  // namespace stillframe

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);
