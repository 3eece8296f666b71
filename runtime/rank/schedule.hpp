#pragma once

#include <map>
#include <optional>

#include "config/config.hpp"
#include "core/text.hpp"

namespace stillframe {

/// Why all ranks must do something at the same call, when only some of them can know that it is time.
enum class Reason : uint8_t {
  stop,     ///< A signal has arrived.
  timer,    ///< `save.every_minutes` have passed.
  failure,  ///< A save has failed.
  put_off,  ///< Snapshots fall due faster than they drain.
};

/// What one call of `maybe_save` does.
struct Due {
  bool save = false;
  bool snapshot = false;
  bool stop = false;
  /// Raise an unreported failure of any save up to this number.
  int64_t report_up_to = 0;
};

/// Decides what `maybe_save` does, the same way on every rank. A round opens when a notice asks for
/// an action: each rank votes its count of calls and makes no further call until the decision, which
/// is one past the highest vote.
class Schedule {
 public:
  explicit Schedule(Config config) : config_(std::move(config)), last_save_(Clock::now()) {}

  bool has_trigger() const;
  int64_t calls() const { return calls_; }
  bool timer_ran_out(Clock::time_point now) const;
  void note_save(Clock::time_point now) { last_save_ = now; }

  /// Whether this rank should post a proposal. If so, it is undecided until its round is decided.
  bool propose(Reason reason);
  /// False if a round for the same reason is under way, which then serves both.
  bool open_round(int64_t round, Reason reason, int64_t failed_number = 0);
  void decide(int64_t round, int64_t call);
  /// The most urgent reason that awaits a decision.
  std::optional<Reason> undecided() const;
  /// The position of the notice that opened a round for this reason, or 0.
  int64_t round_of(Reason reason) const;
  void drop_undecided();

  /// Counts a call. Nothing may be undecided.
  Due next_call(int64_t step);

 private:
  struct Round {
    Reason reason = Reason::stop;
    int64_t failed_number = 0;
    std::optional<int64_t> call;
  };

  bool snapshot_is_due(int64_t step);

  Config config_;
  Clock::time_point last_save_;
  int64_t calls_ = 0;
  std::map<int64_t, Round> rounds_;
  std::vector<Reason> proposed_;
  int64_t put_off_ = 0;
  int64_t skipped_ = 0;
  int64_t since_put_off_ = 0;
};

}  // namespace stillframe
