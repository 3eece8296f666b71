#include "runtime/rank/crew.hpp"

#include "actors/gatherer.hpp"
#include "actors/offloader.hpp"
#include "actors/resolver.hpp"

namespace stillframe {

Crew::Crew(std::shared_ptr<Device> device, const Config& config, const std::string& log_path, int rank)
    : log(Log(log_path, config.log_level).as("trainer", rank)),
      resolver(spawn_resolver(*system, log.as("resolver", rank))),
      offloader(spawn_offloader(*system, std::move(device), config.device_bytes, log.as("offloader", rank))),
      gatherer(spawn_gatherer(*system, log.as("gatherer", rank))) {}

void Crew::fill(std::shared_ptr<Checkpoint> checkpoint, std::vector<Wanted> wanted, std::shared_ptr<Tensors> tensors,
                const Patience& patience) const {
  const auto cancelled = std::make_shared<std::atomic<bool>>(false);
  try {
    patience.get(
        offloader.ask(Fill{std::move(checkpoint), std::make_shared<const std::vector<Wanted>>(std::move(wanted)),
                           std::move(tensors), cancelled}),
        "reading the checkpoint");
  } catch (...) {
    *cancelled = true;
    throw;
  }
}

}  // namespace stillframe
