#pragma once

#include "actors/actor_system.hpp"
#include "actors/log.hpp"
#include "messages/interfaces.hpp"
#include "storage/store.hpp"

namespace stillframe {

/// Hashes and writes one rank's snapshots, straight from shared memory, into the folder with this id.
Persister spawn_persister(caf::actor_system& system, std::shared_ptr<Store> store, std::string folder_id, Log log);

}  // namespace stillframe
