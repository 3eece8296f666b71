#pragma once

#include "actors/actor_system.hpp"
#include "actors/log.hpp"
#include "messages/interfaces.hpp"

namespace stillframe {

/// Turns descriptions into plans, and keeps the tensors' plan for as long as its description stands.
Resolver spawn_resolver(caf::actor_system& system, Log log);

}  // namespace stillframe
