#pragma once

#include "messages/requests.hpp"
#include "tensors.hpp"

namespace stillframe {

/// Turns the rows of Python's `Description` into a LiveState. Addresses are read every time, but the
/// description is built again only if a row, a shape, a dtype or a device has changed.
class Describer {
 public:
  explicit Describer(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  LiveState describe(const py::list& rows, const py::list& tensors, const py::list& values, bool allow_meta);

 private:
  bool still_fits(const std::vector<PieceList::Added>& pieces) const;

  std::shared_ptr<Device> device_;
  py::list rows_;
  std::shared_ptr<const Description> description_;
};

}  // namespace stillframe
