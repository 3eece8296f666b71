#pragma once

#include "binding.hpp"
#include "core/device.hpp"
#include "core/transfers.hpp"
#include "runtime/rank/job_store.hpp"

/// Everything that unwraps torch's Python objects, so that only one file needs those headers.
namespace stillframe {

class TorchDevice;

/// Live tensors that are added piece by piece. A piece is a tensor and its region: None for a whole
/// tensor, or (global shape, offset, placement, window).
class PieceList {
 public:
  explicit PieceList(const std::shared_ptr<Device>& device);

  struct Added {
    size_t tensor = 0;
    const Dims* size = nullptr;
    const std::string* dtype = nullptr;
    int64_t item_bytes = 1;
    bool on_accelerator = false;
  };

  /// Throws an Error that completes "'name' ..." if the tensor has no plain memory.
  Added add(py::handle tensor, py::handle region, bool allow_meta = false);
  /// For a piece that is going to be overwritten.
  std::pair<Added, Box> add_target(py::handle tensor, py::handle region);
  static Box box_of(const Added& added, py::handle region);

  std::shared_ptr<Tensors> tensors() const { return tensors_; }
  std::shared_ptr<Collective> collective(py::handle group, const std::string& wire) const;

 private:
  std::shared_ptr<Tensors> tensors_;
};

std::unique_ptr<JobStore> job_store_of(py::handle store);
/// 0 if torch has no such dtype.
int64_t item_bytes_of(const std::string& dtype);

}  // namespace stillframe
