#include "actors/committer.hpp"

#include "core/error.hpp"
#include "messages/typed_actor.hpp"
#include "storage/lease.hpp"
#include "storage/publisher.hpp"

namespace stillframe {
namespace {

class CommitterState : Immovable {
 public:
  CommitterState(std::shared_ptr<Store> store, std::string holder, Log log)
      : store_(std::move(store)),
        lease_(*store_, std::move(holder)),
        publisher_(*store_, [this] { lease_.check(); }),
        log_(std::move(log)) {}

  bool handle(const Lead& request) {
    const Lease::Attempt attempt = lease_.try_acquire();
    if (attempt == Lease::Attempt::in_use) {
      throw Error("another job is using ", store_->locate(""), " (its keeper is ", lease_.rival(),
                  "). Stop it, or use another folder");
    }
    if (attempt == Lease::Attempt::wait) return false;
    leader_ = request.launch;
    finish_complete_saves();
    discard_if([&](const std::string& id) { return !id.starts_with(leader_); });
    publisher_.empty_trash();
    return true;
  }

  TryCommit::Result handle(const TryCommit& request) {
    if (!publisher_.is_complete(request.save_id)) return std::nullopt;
    const SaveFigures figures = commit(request.save_id);
    // Slow ranks may have added to earlier saves after those failed and were cleared.
    housekeeping([&] { discard_if([&](const std::string& id) { return is_earlier(id, request.save_id); }); });
    return figures;
  }

  Nothing handle(const DiscardSave& request) {
    publisher_.discard(request.save_id);
    return {};
  }

  std::string handle(const SetAside& request) {
    std::string name = publisher_.set_aside(request.step);
    log_.write({Level::error, "set_aside", "is damaged, and was moved to " + name, request.step});
    return name;
  }

  Nothing handle(const WindDown& /*request*/) {
    lease_.mark_finishing();
    return {};
  }

  Nothing handle(const Sweep& request) {
    if (!leader_.empty() && leader_ != request.launch) return {};
    const bool led = !std::exchange(leader_, "").empty();
    housekeeping([&] {
      const auto complete = [&](const std::string& id) { return publisher_.is_complete(id); };
      if (!led &&
          (std::ranges::none_of(publisher_.pending(), complete) || lease_.try_acquire() != Lease::Attempt::acquired))
        return;
      finish_complete_saves();
      if (request.closed) discard_if([](const std::string&) { return true; });
      publisher_.empty_trash();
    });
    lease_.release();
    if (led && request.standalone && publisher_.pending().empty()) store_->remove(kControlFolder);
    return {};
  }

  Nothing handle(const EmptyTrash& /*request*/) {
    housekeeping([&] { publisher_.empty_trash(); });
    return {};
  }

 private:
  SaveFigures commit(const std::string& save_id) {
    const auto start = Clock::now();
    const Publisher::Published published = publisher_.commit(save_id);
    const SaveInfo& save = published.save;
    log_.write({Level::info, "committed",
                concat("committed ", format_bytes(published.figures.bytes), " from ", save.world_size,
                       save.world_size == 1 ? " rank" : " ranks", save.rescued ? ", rescued from memory" : ""),
                save.step, published.figures.bytes, seconds_since(start)});
    housekeeping([&] {
      for (const int64_t step : publisher_.retire(save))
        log_.write({Level::info, "retired", "deleted, as `keep` asks", step});
    });
    return published.figures;
  }

  void finish_complete_saves() {
    publisher_.forget_history();
    for (const std::string& id : publisher_.pending()) {
      try {
        if (publisher_.is_complete(id)) commit(id);
      } catch (const IoError&) {
        throw;  // The save is whole, and a later attempt may commit it.
      } catch (const Error& error) {
        log_.write({Level::warning, "abandoned", concat("cannot finish save ", id, ": ", error.what())});
        publisher_.discard(id);
      }
    }
  }

  template <class Predicate>
  void discard_if(const Predicate& predicate) {
    for (const std::string& id : publisher_.pending()) {
      if (!predicate(id)) continue;
      publisher_.discard(id);
      log_.write({Level::info, "cleared", "cleared the unfinished save " + id});
    }
  }

  // A checkpoint that is committed stays committed, whatever goes wrong after that.
  template <class Work>
  void housekeeping(const Work& work) {
    try {
      work();
    } catch (const Error& error) {
      log_.write({Level::warning, "housekeeping", error.what()});
    }
  }

  std::shared_ptr<Store> store_;
  Lease lease_;
  Publisher publisher_;
  Log log_;
  std::string leader_;
};

}  // namespace

Committer spawn_committer(caf::actor_system& system, std::shared_ptr<Store> store, std::string holder, Log log) {
  Committer committer;
  start_actor(system, std::make_shared<CommitterState>(std::move(store), std::move(holder), std::move(log)), committer);
  return committer;
}

}  // namespace stillframe
