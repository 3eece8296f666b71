#include "actors/actor_system.hpp"

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>

namespace stillframe {

std::shared_ptr<caf::actor_system> make_actor_system() {
  auto config = std::make_shared<caf::actor_system_config>();
  // The default scheduler polls for work. This one sleeps, and only passes messages on.
  config->set("scheduler.policy", caf::atom("sharing"));
  config->set("scheduler.max-threads", 1);
  return {new caf::actor_system(*config),
          [config](caf::actor_system* system) { std::default_delete<caf::actor_system>()(system); }};
}

}  // namespace stillframe
