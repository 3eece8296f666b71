#pragma once

#include "runtime/rank/torch/torch_device.hpp"

namespace stillframe {

/// Enqueues a capture in the trainer's stream order. The arguments must outlive the result.
std::unique_ptr<Drain> begin_capture(const TorchTensors& tensors, const CaptureModes& modes,
                                     const std::vector<Copy>& replicas, Sampling sampling, char* host);

}  // namespace stillframe
