#pragma once

#include <c10/util/intrusive_ptr.h>

#include "core/transfers.hpp"
#include "runtime/rank/job_store.hpp"
#include "runtime/rank/torch/torch_device.hpp"

namespace c10d {
class ProcessGroup;
class Store;
}  // namespace c10d

namespace stillframe {

std::unique_ptr<JobStore> make_job_store(c10::intrusive_ptr<c10d::Store> store);

/// Buckets live on `wire`: the accelerator for NCCL, the CPU for gloo. A null group is a job of one rank.
std::shared_ptr<Collective> make_collective(c10::intrusive_ptr<c10d::ProcessGroup> group, c10::Device wire,
                                            std::shared_ptr<TorchTensors> tensors);

}  // namespace stillframe
