#include "runtime/rank/coordinator.hpp"

#include <csignal>

namespace stillframe {
namespace {

using namespace std::chrono_literals;

constexpr auto kDeadlineTick = 250ms;
constexpr auto kDeadlineGrace = 2s;
// Ranks vote from a thread that training does not hold up, so one that needs longer than this is gone.
constexpr auto kStopVoteWait = 10s;
constexpr auto kCloseWait = 10s;
constexpr size_t kSnapshotSlots = 3;

std::string finished_ballot(int64_t number) { return concat("finished/", number); }
std::string round_ballot(int64_t round) { return concat("round/", round); }

}  // namespace

Coordinator::Coordinator(Peers& peers, EventLoop& loop, const Config& config, Log log,
                         std::function<void(int64_t)> on_failure)
    : peers_(&peers),
      loop_(&loop),
      log_(std::move(log)),
      on_failure_(std::move(on_failure)),
      patience_(peers.patience().lasting(peers.patience().timeout + (2 * kDeadlineGrace))),
      ledger_(config.snapshot_every_steps == 0 ? 1 : kSnapshotSlots),
      schedule_(config),
      signals_(config.save_on_signals.empty() ? nullptr : std::make_unique<SignalWatch>(config.save_on_signals)),
      bulletin_(
          peers,
          [this](int64_t position, const Notice& notice) {
            const Lock lock(mutex_);
            std::visit([&](const auto& content) { on(position, content); }, notice);
            changed_.notify_all();
          },
          [this](const std::string& cause) { on_store_lost(cause); }) {
  if (!signals_) return;
  loop.while_readable(signals_->descriptor(), [this] {
    const Lock lock(mutex_);
    take_signal();
    return true;
  });
}

Due Coordinator::next_call(int64_t step) {
  Lock lock(mutex_);
  if (!schedule_.has_trigger()) {
    throw Error(
        "maybe_save has nothing to follow. Set save.every_steps, save.every_minutes, save.on_signals or "
        "snapshot.every_steps in the configuration, or call save(step)");
  }
  if (signals_) take_signal();
  if (peers_->rank() == 0 && schedule_.timer_ran_out(Clock::now()) && schedule_.propose(Reason::timer))
    bulletin_.post(notice::Proposal{Reason::timer});
  await_decisions(lock);
  Due due = schedule_.next_call(step);
  if (due.stop) pending_signal_ = 0;
  // With a rank gone there is nobody to agree with, and nobody to strand.
  if (!absence().empty()) due.report_up_to = ledger_.last_number();
  return due;
}

void Coordinator::await_decisions(Lock& lock) {
  const auto reason = schedule_.undecided();
  if (!reason) return;
  const Patience& usual = peers_->patience();
  const Patience patience =
      usual.lasting(reason == Reason::stop ? std::min<Clock::duration>(usual.timeout, kStopVoteWait) : usual.timeout);
  patience.wait(changed_, lock, [&] { return !schedule_.undecided() || !absence().empty(); });
  const auto stuck = schedule_.undecided();
  if (!stuck) return;
  if (absence().empty()) {
    bulletin_.post_absentees(round_ballot(schedule_.round_of(*stuck)),
                             [number = ledger_.last_number()](const std::vector<int>& absent) {
                               return protocol::Left{absent.empty() ? 0 : absent.front(), number, true};
                             });
    patience.lasting(kDeadlineGrace).wait(changed_, lock, [&] { return !absence().empty(); });
    if (absence().empty()) store_lost_ = "the job's store does not answer; rank 0 or its node may be stopped";
  }
  schedule_.drop_undecided();
  const bool others_finished = left_ && !left_->died;
  if (stuck != Reason::failure && !others_finished)
    throw Error("the ranks cannot agree on a step to save: ", absence());
}

Coordinator::Started Coordinator::begin(int64_t step, bool durable) {
  const auto now = Clock::now();
  Lock lock(mutex_);
  const auto capturing = [](const Save& save) { return save.capturing; };
  if (!durable && !ledger_.where(capturing).empty() && schedule_.propose(Reason::put_off))
    bulletin_.post(notice::Proposal{Reason::put_off});
  const auto blocks = [&](const Save& save) { return save.capturing || (durable && save.durable && !save.outcome); };
  patience_.wait(changed_, lock, [&] { return ledger_.where(blocks).empty() && ledger_.free_slot(); });
  const auto slot = ledger_.where(capturing).empty() ? ledger_.free_slot() : std::nullopt;

  const SavePtr save = ledger_.begin(step, durable, Clock::now());
  save->stall_seconds = seconds_since(now);
  if (durable) schedule_.note_save(Clock::now());
  if (save->outcome) record_outcome(*save, *save->outcome);
  if (!std::exchange(watching_deadlines_, true)) loop_->after(kDeadlineTick, [this] { watch_deadlines(); });
  fail_what_cannot_end();
  if (!slot) {
    save->capture_error =
        "no buffer became free within " + peers_->patience().in_words() + ": an earlier write is stuck";
    fail_everywhere(save->number, save->capture_error);
    return {save, std::nullopt};
  }
  save->capturing = true;
  ledger_.occupy(*slot, save);
  return {save, slot};
}

void Coordinator::refuse(const SavePtr& save, const std::string& cause) {
  Lock lock(mutex_);
  save->capturing = false;
  save->capture_error = cause;
  fail_everywhere(save->number, cause);
  bulletin_.vote(concat("refused/", save->number), 0,
                 [number = save->number, all = peers_->world_size()](int count, int64_t) {
                   return count == all ? std::optional<Notice>(notice::Refusal{number, true}) : std::nullopt;
                 });
  // Raising alone would strand the others in their next collective.
  const auto decided = [&] { return (save->all_refused && save->outcome) || !store_lost_.empty(); };
  if (!patience_.lasting(kDeadlineGrace).wait(changed_, lock, decided))
    bulletin_.post(notice::Refusal{save->number, false});
  patience_.wait(changed_, lock, decided);
  if (save->all_refused == true) raise(*save);
}

bool Coordinator::skip_if_failed(const SavePtr& save) {
  const Lock lock(mutex_);
  if (!save->outcome || !save->failed()) return false;
  save->capturing = false;
  save->capture_error = save->failure;
  return true;
}

void Coordinator::spoil(const SavePtr& save) {
  const Lock lock(mutex_);
  const std::string cause = "the call was interrupted while it copied the state";
  fail_everywhere(save->number, cause);
  conclude({save->number, cause});
}

void Coordinator::add_stall(const SavePtr& save, double seconds) {
  const Lock lock(mutex_);
  save->stall_seconds += seconds;
}

void Coordinator::await_fence() {
  const auto start = Clock::now();
  Lock lock(mutex_);
  for (const SavePtr& save : ledger_.where([](const Save& candidate) { return candidate.fenced; })) {
    // If the step goes ahead after all, the fingerprints fail the save.
    patience_.wait(changed_, lock, [&] { return !save->fenced; });
    save->stall_seconds += seconds_since(start);
  }
}

void Coordinator::await_capture(const SavePtr& save) {
  Lock lock(mutex_);
  if (!patience_.wait(changed_, lock, [&] { return !save->capturing; })) {
    save->capture_error = "the copy to host memory did not end within " + peers_->patience().in_words();
    conclude({save->number, save->capture_error});
  }
  if (save->capture_error.empty()) return;
  lock.unlock();
  await_outcome(save);
}

void Coordinator::await_outcome(const SavePtr& save) {
  Lock lock(mutex_);
  if (!patience_.wait(changed_, lock, [&] { return save->outcome.has_value(); }))
    conclude({save->number, "it did not end within " + peers_->patience().in_words()});
  if (save->failed()) raise(*save);
}

void Coordinator::await_quiet(bool captures_only) {
  Lock lock(mutex_);
  const auto under_way = [&](const Save& save) {
    return save.capturing || (!captures_only && save.durable && !save.outcome);
  };
  patience_.wait(changed_, lock, [&] { return ledger_.where(under_way).empty(); });
}

bool Coordinator::is_done(const SavePtr& save) {
  const Lock lock(mutex_);
  return save->outcome.has_value();
}

void Coordinator::report_failures(int64_t up_to, bool durable_only) {
  const Lock lock(mutex_);
  const auto unseen = ledger_.where([&](const Save& save) {
    return save.failed() && !save.reported && save.number <= up_to && (save.durable || !durable_only);
  });
  for (const SavePtr& save : unseen) save->reported = true;
  if (!unseen.empty()) raise(*unseen.front());
}

bool Coordinator::leave(bool died) {
  Lock lock(mutex_);
  leaving_ = true;
  const protocol::Left left{peers_->rank(), ledger_.last_number(), died};
  if (!died) {
    // Only the first rank to close says so, or every rank would hear from every other.
    bulletin_.vote("closed", 0, [left, all = peers_->world_size()](int count, int64_t) -> std::optional<Notice> {
      if (count == all) return notice::AllClosed{};
      return count == 1 ? std::optional<Notice>(left) : std::nullopt;
    });
    const auto hopeless = [&] { return (left_ && left_->died) || !store_lost_.empty(); };
    patience_.lasting(std::min<Clock::duration>(kCloseWait, peers_->patience().timeout)).wait(changed_, lock, [&] {
      return all_closed_ || hopeless();
    });
  }
  if (!all_closed_) bulletin_.post(protocol::Left{left.rank, left.last_number, died, true});
  return all_closed_;
}

int64_t Coordinator::last_number() {
  const Lock lock(mutex_);
  return ledger_.last_number();
}

void Coordinator::note_intact(int64_t step) {
  const Lock lock(mutex_);
  intact_step_ = step;
  schedule_.note_save(Clock::now());
}

void Coordinator::set_fenced(const SavePtr& save, bool fenced) {
  const Lock lock(mutex_);
  save->fenced = fenced;
  changed_.notify_all();
}

std::optional<int64_t> Coordinator::submitting(const SavePtr& save) {
  const Lock lock(mutex_);
  if (save->outcome && save->failed()) {
    save->capture_error = save->outcome->error;
    return std::nullopt;
  }
  save->writing = save->durable;
  return ledger_.agreed();
}

void Coordinator::captured(const SavePtr& save, const std::string& error) {
  const Lock lock(mutex_);
  save->capturing = false;
  save->fenced = false;
  if (!error.empty()) {
    save->writing = false;
    save->capture_error = error;
    fail_everywhere(save->number, error);
  } else if (!save->durable) {
    vote_finished(*save);
  }
  changed_.notify_all();
}

void Coordinator::on_keeper_message(const protocol::ToRank& message) {
  const Lock lock(mutex_);
  if (const auto* outcome = std::get_if<protocol::Outcome>(&message)) {
    store_lost_.empty() ? bulletin_.post(*outcome) : conclude(*outcome);
  } else if (const auto* left = std::get_if<protocol::Left>(&message)) {
    if (!left_ || !left_->died) bulletin_.post(*left);
    on(0, *left);
  } else if (const auto* written = std::get_if<protocol::Written>(&message)) {
    if (const SavePtr save = ledger_.find(written->number)) {
      save->writing = false;
      written->error.empty() ? vote_finished(*save) : fail_everywhere(save->number, written->error);
    }
  }
  changed_.notify_all();
}

void Coordinator::on_keeper_lost() {
  const Lock lock(mutex_);
  const auto needs_it = [&](const Save& save) {
    return save.writing || (peers_->rank() == 0 && save.durable && !save.capturing && !save.outcome);
  };
  for (const SavePtr& save : ledger_.where(needs_it)) {
    save->writing = false;
    fail_everywhere(save->number, "the keeper process died. The next save starts another");
  }
  changed_.notify_all();
}

void Coordinator::on(int64_t position, const protocol::Outcome& outcome) {
  conclude(outcome);
  if (outcome.error.empty()) return;
  // Only here: a save that a rank gives up on alone, having lost its peers, may still be committed.
  if (const SavePtr save = ledger_.find(outcome.number); !save || save->failed()) on_failure_(outcome.number);
  // Each failure notice opens a round on every rank, even where it is no news.
  open_round(position, Reason::failure, outcome.number);
}

void Coordinator::on(int64_t position, const protocol::Left& left) {
  death_announced_ |= left.died && position != 0;
  if (left.rank == peers_->rank() && leaving_) return;
  if (!left_ || (left.died && !left_->died)) left_ = left;
  if (left.died) peers_->give_up(absence());
  fail_what_cannot_end();
}

void Coordinator::on(int64_t position, const notice::Proposal& proposal) { open_round(position, proposal.reason); }

void Coordinator::on(int64_t /*position*/, const notice::Decision& decision) {
  schedule_.decide(decision.round, decision.call);
}

void Coordinator::on(int64_t /*position*/, const notice::Refusal& refusal) {
  if (const SavePtr save = ledger_.find(refusal.number); save && !save->all_refused)
    save->all_refused = refusal.unanimous;
}

void Coordinator::on(int64_t /*position*/, const notice::AllClosed& /*closed*/) { all_closed_ = true; }

void Coordinator::on_store_lost(const std::string& cause) {
  const Lock lock(mutex_);
  store_lost_ = cause;
  fail_what_cannot_end();
  changed_.notify_all();
}

void Coordinator::take_signal() {
  const int number = signals_->take();
  if (number == 0 || leaving_) return;
  pending_signal_ = number;
  if (schedule_.propose(Reason::stop)) bulletin_.post(notice::Proposal{Reason::stop});
  if (number != SIGTERM) return;
  // torchrun also sends it when a peer has died. No save can follow then, and the trainer may be stuck
  // in a collective.
  for (const Clock::duration delay :
       {Clock::duration(kDeadlineGrace), Clock::duration(kStopVoteWait + (2 * kDeadlineGrace))}) {
    loop_->after(delay, [this, patient = delay < kStopVoteWait] {
      const Lock lock(mutex_);
      const bool hopeless = (left_ && left_->died) || (!patient && schedule_.undecided() == Reason::stop);
      if (pending_signal_ == SIGTERM && hopeless && !leaving_) die_as_by_default(SIGTERM);
    });
  }
}

void Coordinator::open_round(int64_t position, Reason reason, int64_t failed_number) {
  if (!schedule_.open_round(position, reason, failed_number)) return;
  bulletin_.vote(round_ballot(position), schedule_.calls(),
                 [position, all = peers_->world_size()](int count, int64_t highest) {
                   return count == all ? std::optional<Notice>(notice::Decision{position, highest + 1}) : std::nullopt;
                 });
}

void Coordinator::conclude(const protocol::Outcome& outcome) {
  const SavePtr save = ledger_.conclude(outcome);
  changed_.notify_all();
  if (save && save->begun) record_outcome(*save, outcome);
}

void Coordinator::record_outcome(Save& save, const protocol::Outcome& outcome) {
  Event event{Level::error, "failed", "", save.step};
  if (save.failed()) {
    event.message = save.failure =
        concat(save.durable ? "step " : "the snapshot of step ", save.step, " was not saved: ", outcome.error, ".",
               intact_step_ ? concat(" Step ", *intact_step_, " is intact.") : "");
  } else if (save.durable) {
    intact_step_ = save.step;
    const double seconds = seconds_since(save.started);
    event = {Level::info,
             "saved",
             concat("saved step ", save.step, ": ", format_transfer(outcome.bytes, seconds), "; training waited ",
                    format_seconds(save.stall_seconds)),
             save.step,
             outcome.bytes,
             seconds};
  } else {
    return;
  }
  peers_->rank() == 0 ? log_.announce(event) : log_.write(event);
}

void Coordinator::fail_everywhere(int64_t number, const std::string& cause) {
  const protocol::Outcome outcome{number,
                                  peers_->world_size() == 1 ? cause : concat("rank ", peers_->rank(), ": ", cause)};
  store_lost_.empty() ? bulletin_.post(outcome) : conclude(outcome);
}

void Coordinator::fail_what_cannot_end() {
  const auto doomed = [&](const Save& save) {
    if (save.outcome || (leaving_ && !save.durable)) return false;
    // Rank 0 hears of the commit from its keeper, so only a save that lacks a rank is lost to it.
    if (!store_lost_.empty() && (peers_->rank() != 0 || !save.durable)) return true;
    return left_ && (save.number > left_->last_number || (death_announced_ && !save.durable));
  };
  for (const SavePtr& save : ledger_.where(doomed)) conclude({save->number, absence()});
}

void Coordinator::vote_finished(const Save& save) {
  // For a durable save the votes only tell who is late. Its outcome comes from the committer.
  bulletin_.vote(finished_ballot(save.number), 0,
                 [number = save.number, needed = save.durable ? 0 : peers_->world_size()](int count, int64_t) {
                   return count == needed ? std::optional<Notice>(protocol::Outcome{number}) : std::nullopt;
                 });
}

void Coordinator::watch_deadlines() {
  const Lock lock(mutex_);
  const Patience& patience = peers_->patience();
  const std::string limit = " within " + patience.in_words();
  const auto open = ledger_.where([](const Save& save) { return !save.outcome; });
  for (const SavePtr& save : open) {
    const auto age = Clock::now() - save->started;
    if (age > patience.timeout + kDeadlineGrace) {
      conclude({save->number, "the job's store did not answer" + limit + "; rank 0 or its node may be stopped"});
    } else if (age > patience.timeout && !std::exchange(save->overdue, true)) {
      const std::vector<int> self = save->busy() ? std::vector{peers_->rank()} : std::vector<int>();
      bulletin_.post_absentees(
          finished_ballot(save->number), [number = save->number, limit, self](const std::vector<int>& absent) {
            const std::vector<int>& late = absent.empty() ? self : absent;
            return protocol::Outcome{
                number,
                (late.empty() ? "rank 0 did not report a commit" : format_ranks(late) + " did not finish it") + limit};
          });
    }
  }
  watching_deadlines_ = !open.empty();
  if (watching_deadlines_) loop_->after(kDeadlineTick, [this] { watch_deadlines(); });
}

void Coordinator::raise(Save& save) {
  save.reported = true;
  throw Error(save.failure);
}

std::string Coordinator::absence() const {
  if (!left_) return store_lost_;
  return concat("rank ", left_->rank, left_->died ? " has died or does not answer" : " has closed its Checkpointer");
}

}  // namespace stillframe
