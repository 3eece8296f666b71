#pragma once

#include "actors/actor_system.hpp"
#include "actors/log.hpp"
#include "messages/interfaces.hpp"

namespace stillframe {

/// Moves bytes between live tensors and the rank's snapshot buffers. `device_bytes` is the `memory.device` setting.
Offloader spawn_offloader(caf::actor_system& system, std::shared_ptr<Device> device,
                          std::optional<uint64_t> device_bytes, Log log);

}  // namespace stillframe
