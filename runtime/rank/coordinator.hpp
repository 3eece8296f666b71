#pragma once

#include "actors/log.hpp"
#include "runtime/keeper/event_loop.hpp"
#include "runtime/rank/bulletin.hpp"
#include "runtime/rank/ledger.hpp"
#include "runtime/rank/signal_watch.hpp"

namespace stillframe {

/// Keeps this rank's view of the job's saves in step with the other ranks'. News comes in from the
/// keeper, the bulletin, the offloader, signals and timers; the trainer waits here for what it needs.
class Coordinator : Immovable {
 public:
  struct Started {
    SavePtr save;
    /// Nothing if no buffer became free, in which case the save has failed.
    std::optional<size_t> slot;
  };

  /// `on_failure` tells the keeper about a failed save. `loop` must stop before this is destroyed.
  Coordinator(Peers& peers, EventLoop& loop, const Config& config, Log log,
              std::function<void(int64_t number)> on_failure);

  // For the trainer.
  Due next_call(int64_t step);
  /// Waits for a buffer, and for the previous save if both are durable.
  Started begin(int64_t step, bool durable);
  /// Fails a save whose state could not be described. Throws if that happened on every rank.
  void refuse(const SavePtr& save, const std::string& cause);
  /// Ends the capture of a save that has failed already, and returns true. Its buffer may hold the
  /// last snapshot that a dead rank shares.
  bool skip_if_failed(const SavePtr& save);
  /// Fails a save that the trainer stopped waiting for: it may change tensors that are not copied yet.
  void spoil(const SavePtr& save);
  void add_stall(const SavePtr& save, double seconds);
  void await_fence();
  void await_capture(const SavePtr& save);
  void await_outcome(const SavePtr& save);
  /// Waits until no capture, and unless `captures_only` no durable save, is under way. Raises nothing.
  void await_quiet(bool captures_only);
  /// A copy, since other threads change the original.
  Save look_at(const SavePtr& save);
  /// Throws the oldest failure that the user has not seen.
  void report_failures(int64_t up_to, bool durable_only);
  /// Returns whether every rank closed.
  bool leave(bool died);
  int64_t last_number();
  size_t slot_count() const { return ledger_.slot_count(); }
  void note_intact(int64_t step);

  // For the offloader.
  void set_fenced(const SavePtr& save, bool fenced);
  /// Call it just before the keeper gets the snapshot. Returns `Ledger::agreed`, or nothing if the save has failed.
  std::optional<int64_t> submitting(const SavePtr& save);
  void captured(const SavePtr& save, const std::string& error);

  // For the keeper's link.
  void on_keeper_message(const protocol::ToRank& message);
  void on_keeper_lost();

 private:
  using Lock = std::unique_lock<std::mutex>;

  static constexpr std::chrono::milliseconds kDeadlineTick{250};
  static constexpr std::chrono::seconds kDeadlineGrace{2};
  /// Ranks vote from a thread that training does not hold up, so one that needs longer than this is gone.
  static constexpr std::chrono::seconds kStopVoteWait{10};

  static std::string round_ballot(int64_t round) { return concat("round/", round); }

  void on(int64_t position, const protocol::Outcome& outcome);
  void on(int64_t position, const protocol::Left& left);
  void on(int64_t position, const notice::Proposal& proposal);
  void on(int64_t position, const notice::Decision& decision);
  void on(int64_t position, const notice::Refusal& refusal);
  void on(int64_t position, const notice::AllClosed& closed);
  void on_store_lost(const std::string& cause);
  void take_signal();

  void open_round(int64_t position, Reason reason, int64_t failed_number = 0);
  void await_decisions(Lock& lock);
  void conclude(const protocol::Outcome& outcome);
  void fail_everywhere(int64_t number, const std::string& cause);
  void fail_what_cannot_end();
  void vote_finished(const Save& save);
  void watch_deadlines();
  void record_outcome(Save& save, const protocol::Outcome& outcome);
  [[noreturn]] static void raise(Save& save);
  std::string absence() const;

  Peers* peers_;
  EventLoop* loop_;
  Log log_;
  std::function<void(int64_t)> on_failure_;
  /// A little longer than the timeout, which the deadline watch enforces with a better message.
  Patience patience_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Ledger ledger_;
  Schedule schedule_;
  /// The rank whose leaving ended this launch's saves.
  std::optional<protocol::Left> left_;
  /// A death is on the bulletin, after any snapshot that the dead rank saw succeed.
  bool death_announced_ = false;
  std::string store_lost_;
  std::optional<int64_t> intact_step_;
  bool watching_deadlines_ = false;
  bool all_closed_ = false;
  bool leaving_ = false;
  int pending_signal_ = 0;
  std::unique_ptr<SignalWatch> signals_;
  Bulletin bulletin_;
};

}  // namespace stillframe
