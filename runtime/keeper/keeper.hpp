#pragma once

#include <list>

#include "actors/actor_system.hpp"
#include "actors/log.hpp"
#include "runtime/keeper/event_loop.hpp"
#include "runtime/keeper/keeper_options.hpp"
#include "runtime/keeper/launch.hpp"

namespace stillframe {

/// The process that holds a node's snapshots and writes them, whether or not their trainers live.
/// Events only record what happened, and `advance` decides what follows.
class Keeper : Immovable {
 public:
  Keeper(const KeeperOptions& options, Descriptor listener);

  /// Returns once the trainers have closed, or `linger_seconds` after they died.
  void run() { loop_.run(); }

 private:
  using TrainerPtr = std::shared_ptr<Trainer>;
  using LaunchPtr = std::shared_ptr<Launch>;
  using Descriptors = std::vector<Descriptor>;

  struct Waiter {
    TrainerPtr trainer;
    int64_t message = 0;
    Clock::time_point since;
  };

  void accept_trainer();
  bool hear(const TrainerPtr& trainer);
  void dispatch(const TrainerPtr& trainer, std::string_view bytes, Descriptors descriptors);
  void on(const TrainerPtr& trainer, const protocol::Hello& hello);
  void on(const TrainerPtr& trainer, const protocol::Settle& settle);
  void on(const TrainerPtr& trainer, const protocol::TakeLead& take_lead);
  void on(const TrainerPtr& trainer, protocol::Submit submit, Descriptors descriptors);
  void on(const TrainerPtr& trainer, const protocol::Discard& discard);
  void on(const TrainerPtr& trainer, const protocol::MoveAside& move);
  void on(const TrainerPtr& trainer, const protocol::Borrow& borrow);
  void on(const TrainerPtr& trainer, const protocol::Release& release);
  void on(const TrainerPtr& trainer, const protocol::Leave& leave);
  void on(const TrainerPtr& asker, const protocol::Inquire& inquire);

  void lead(const TrainerPtr& trainer, int64_t message);
  void write(const LaunchPtr& launch, const TrainerPtr& trainer, Held& held);
  void rescue(const LaunchPtr& launch);
  void try_commit(const LaunchPtr& launch);
  void sweep(const LaunchPtr& launch);

  void advance();
  void advance(const LaunchPtr& launch);
  bool answer_if_settled(const Waiter& waiter);
  bool should_exit() const;
  bool folder_is_gone() const;
  LaunchPtr launch_of(const Trainer& trainer) const;

  /// Sends a request, and handles its reply on the keeper's thread.
  template <class Address, class R, class OnReply>
  void request(const Address& actor, R message, const OnReply& on_reply);

  EventLoop loop_;
  Descriptor listener_;
  std::string folder_id_;
  std::shared_ptr<Store> store_;
  Log log_;
  std::shared_ptr<caf::actor_system> system_ = make_actor_system();
  Committer committer_;
  /// Oldest first.
  std::list<LaunchPtr> launches_;
  std::list<Waiter> settling_;
  int strangers_ = 0;
  int requests_ = 0;
  bool tick_pending_ = false;
  Clock::time_point swept_;
  /// When to stop holding dead launches' memory, or waiting for the first trainer.
  Clock::time_point linger_until_;
  std::optional<Clock::time_point> terminated_;
};

}  // namespace stillframe
