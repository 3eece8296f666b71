#pragma once

#include <optional>
#include <string>

#include "storage/pickle_reader.hpp"

namespace stillframe {

/// A tensor as `torch.save` pickles it: a view of a storage that is another member of the archive.
struct PickledTensor {
  std::string_view dtype;
  std::string storage_member;
  int64_t offset = 0;
  Dims shape;
  Dims strides;
};

/// Nothing unless the node rebuilds a plain tensor or parameter.
std::optional<PickledTensor> as_tensor(const Pickled& node);
/// For a tensor of a sane, non-empty shape.
bool lies_in_storage(const PickledTensor& tensor, uint64_t elements);

}  // namespace stillframe
