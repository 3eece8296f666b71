#pragma once

#include "actors/actor_system.hpp"
#include "actors/log.hpp"
#include "messages/interfaces.hpp"
#include "storage/store.hpp"

namespace stillframe {

/// Holds the folder's lease under the name `holder`, publishes checkpoints and applies retention.
/// It works from receipts in storage alone, and needs no live trainer.
Committer spawn_committer(caf::actor_system& system, std::shared_ptr<Store> store, std::string holder, Log log);

}  // namespace stillframe
