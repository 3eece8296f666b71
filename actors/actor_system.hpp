#pragma once

#include <memory>

namespace caf {
class actor_system;
}

namespace stillframe {

/// Dropping the result waits for its actors, so their addresses must go first.
std::shared_ptr<caf::actor_system> make_actor_system();

}  // namespace stillframe
