#include "actors/persister.hpp"

#include "core/error.hpp"
#include "messages/typed_actor.hpp"
#include "storage/persist.hpp"
#include "storage/run_folder.hpp"

namespace stillframe {
namespace {

struct PersisterState {
  std::shared_ptr<Store> store;
  std::string folder_id;
  Log log;
  std::optional<Reuse> reuse;

  Nothing handle(const Persist& request) {
    const auto start = Clock::now();
    const int64_t step = request.snapshot->save.step;
    // Writing would make the folder again, and bring a deleted run back to life.
    if (!has_folder_id(*store, folder_id)) throw Error(store->locate(""), " was deleted or moved");
    log.write({Level::info, "writing", "began to write " + format_bytes(request.snapshot->bytes()), step});
    try {
      if (!reuse) reuse.emplace(*store, request.snapshot->rank);
      const uint64_t bytes = persist(*store, *request.snapshot, *reuse);
      const uint64_t unchanged = request.snapshot->bytes() - bytes;
      const std::string shared = unchanged == 0 ? "" : concat(", and shared ", format_bytes(unchanged), " unchanged");
      const double seconds = seconds_since(start);
      log.write({Level::info, "wrote", "wrote " + format_transfer(bytes, seconds) + shared, step, bytes, seconds});
    } catch (const Error& error) {
      log.write({Level::error, "failed", error.what(), step});
      throw;
    }
    return {};
  }
};

}  // namespace

Persister spawn_persister(caf::actor_system& system, std::shared_ptr<Store> store, std::string folder_id, Log log) {
  Persister persister;
  start_actor(system,
              std::make_shared<PersisterState>(PersisterState{std::move(store), std::move(folder_id), std::move(log)}),
              persister);
  return persister;
}

}  // namespace stillframe
