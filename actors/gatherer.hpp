#pragma once

#include "actors/actor_system.hpp"
#include "actors/log.hpp"
#include "messages/interfaces.hpp"

namespace stillframe {

/// Assembles full tensors from shards and scatters them. The trainer must wait while it works,
/// because collectives from a second thread deadlock with those of training.
Gatherer spawn_gatherer(caf::actor_system& system, Log log);

}  // namespace stillframe
