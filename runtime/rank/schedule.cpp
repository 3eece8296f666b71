#include "runtime/rank/schedule.hpp"

#include <algorithm>

namespace stillframe {
namespace {

// After this many snapshots without trouble, one fewer is skipped between them.
constexpr int64_t kSnapshotsBeforeRetry = 100;

bool is_multiple(int64_t step, int64_t interval) { return interval != 0 && step % interval == 0; }

}  // namespace

bool Schedule::has_trigger() const {
  return config_.save_every_steps != 0 || config_.save_every_minutes != 0 || !config_.save_on_signals.empty() ||
         config_.snapshot_every_steps != 0;
}

bool Schedule::timer_ran_out(Clock::time_point now) const {
  return config_.save_every_minutes != 0 && now - last_save_ >= to_duration(config_.save_every_minutes * 60);
}

int64_t Schedule::round_of(Reason reason) const {
  const auto found = std::ranges::find_if(rounds_, [&](const auto& round) { return round.second.reason == reason; });
  return found == rounds_.end() ? 0 : found->first;
}

bool Schedule::propose(Reason reason) {
  if (round_of(reason) != 0 || std::ranges::count(proposed_, reason) != 0) return false;
  proposed_.push_back(reason);
  return true;
}

bool Schedule::open_round(int64_t round, Reason reason, int64_t failed_number) {
  std::erase(proposed_, reason);
  // Only undecided rounds merge: ranks see decisions in the same order, but act on them at different times.
  const auto merges = [&](const auto& other) { return other.second.reason == reason && !other.second.call; };
  if (const auto found = std::ranges::find_if(rounds_, merges); found != rounds_.end()) {
    found->second.failed_number = std::max(found->second.failed_number, failed_number);
    return false;
  }
  rounds_[round] = {reason, failed_number, std::nullopt};
  return true;
}

void Schedule::decide(int64_t round, int64_t call) {
  if (const auto found = rounds_.find(round); found != rounds_.end()) found->second.call = call;
}

std::optional<Reason> Schedule::undecided() const {
  std::vector<Reason> reasons = proposed_;
  for (const auto& [position, round] : rounds_) {
    if (!round.call) reasons.push_back(round.reason);
  }
  return reasons.empty() ? std::nullopt : std::optional(std::ranges::min(reasons));
}

void Schedule::drop_undecided() {
  proposed_.clear();
  std::erase_if(rounds_, [](const auto& round) { return !round.second.call; });
}

Due Schedule::next_call(int64_t step) {
  ++calls_;
  Due due{.save = is_multiple(step, config_.save_every_steps)};
  bool put_off = false;
  std::erase_if(rounds_, [&](const auto& entry) {
    const Round& round = entry.second;
    if (round.call != calls_) return false;
    due.stop |= round.reason == Reason::stop;
    due.save |= round.reason == Reason::stop || round.reason == Reason::timer;
    due.report_up_to = std::max(due.report_up_to, round.failed_number);
    put_off |= round.reason == Reason::put_off;
    return true;
  });
  if (put_off) {
    ++put_off_;
    since_put_off_ = 0;
  }
  due.snapshot = snapshot_is_due(step) && !due.save;
  return due;
}

bool Schedule::snapshot_is_due(int64_t step) {
  if (!is_multiple(step, config_.snapshot_every_steps) || skipped_++ < put_off_) return false;
  skipped_ = 0;
  if (put_off_ > 0 && ++since_put_off_ % kSnapshotsBeforeRetry == 0) --put_off_;
  return true;
}

}  // namespace stillframe
