#pragma once

#include <cstdint>
#include <string_view>

namespace stillframe {

/// One of torch's element types, as far as it can be known without torch.
struct DType {
  std::string_view name;
  int64_t bytes = 1;
  /// Its code in a safetensors file, if that format has it.
  std::string_view safetensors;
  /// The class that `torch.save` names for its storages, if it has one of its own.
  std::string_view storage;
};

/// Null if no dtype has that text in that field.
const DType* find_dtype(std::string_view text, std::string_view DType::* field = &DType::name);

}  // namespace stillframe
