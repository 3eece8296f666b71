#include "runtime/keeper/keeper.hpp"

#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "actors/committer.hpp"
#include "actors/persister.hpp"
#include "core/error.hpp"
#include "storage/location.hpp"
#include "storage/run_folder.hpp"

namespace stillframe {
namespace {

using namespace std::chrono_literals;
using Phase = Launch::Phase;

constexpr auto kTick = 20ms;
constexpr auto kSweepInterval = 500ms;
constexpr auto kLeaseRetry = 100ms;
constexpr auto kFirstTrainerWait = 10s;
// Trainers that are being stopped get this long to go, before they count as alive.
constexpr auto kGrace = 2s;

std::string host_name() {
  std::array<char, 65> name{};
  ::gethostname(name.data(), name.size() - 1);
  std::ranges::replace(name, '/', '-');
  return name.data();
}

// The same for two processes exactly if they would compete for one socket name.
std::string lease_holder_name(const KeeperOptions& options) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code unknown;
  const std::string network = std::filesystem::read_symlink("/proc/self/ns/net", unknown);
  const std::string place = boot.empty() || unknown ? random_id() : boot + network;
  return concat(host_name(), "-",
                hash_of(place + protocol::socket_name(options.folder, options.folder_id)).hex().substr(0, 16));
}

}  // namespace

Keeper::Keeper(const KeeperOptions& options, Descriptor listener)
    : listener_(std::move(listener)),
      folder_id_(options.folder_id),
      store_(open_store(options.folder)),
      log_(Log(options.log_level.empty()
                   ? ""
                   : concat(log_folder(options.folder), "/keeper-", host_name(), "-", ::getpid(), ".jsonl"),
               options.log_level)
               .as("keeper", std::nullopt)),
      committer_(spawn_committer(*system_, store_, lease_holder_name(options), log_.as("committer", std::nullopt))),
      linger_until_(Clock::now() + kFirstTrainerWait) {
  loop_.while_readable(listener_.get(), [this] {
    accept_trainer();
    return true;
  });
  loop_.on_termination([this] {
    log_.write({Level::warning, "terminating", "was told to terminate, and ends its writes first"});
    terminated_ = Clock::now();
    advance();
  });
  loop_.post([this] { advance(); });
}

template <class Address, class R, class OnReply>
void Keeper::request(const Address& actor, R message, const OnReply& on_reply) {
  ++requests_;
  actor.send(std::move(message), [this, on_reply](Reply<R> reply) {
    loop_.post([this, on_reply, reply = std::move(reply)] {
      --requests_;
      on_reply(reply);
      advance();
    });
  });
}

void Keeper::accept_trainer() {
  Descriptor socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  const PeerIdentity peer = identify_peer(socket.get());
  if (!peer.same_user || terminated_) return;
  auto trainer = std::make_shared<Trainer>();
  trainer->channel = std::make_unique<Channel>(std::move(socket), kGrace);
  trainer->channel->send(protocol::greeting());
  ++strangers_;
  loop_.while_readable(trainer->channel->descriptor(), [this, trainer] { return hear(trainer); });
  // A dead trainer's forked children keep its socket open, so watch the process itself too.
  const Descriptor process(static_cast<int>(::syscall(SYS_pidfd_open, peer.pid, 0)));
  if (!process) return;
  loop_.while_readable(process.get(), [known = std::weak_ptr(trainer)] {
    if (const TrainerPtr dead = known.lock())
      ::shutdown(dead->channel->descriptor(), SHUT_RD);  // What it sent is still read.
    return false;
  });
}

bool Keeper::hear(const TrainerPtr& trainer) {
  bool open = false;
  try {
    open = trainer->channel->receive(
        [&](std::string_view bytes, Descriptors descriptors) { dispatch(trainer, bytes, std::move(descriptors)); });
  } catch (const std::exception& error) {
    log_.write({Level::error, "dropped", concat("dropped a trainer: ", error.what())});
    trainer->channel->hang_up();
  }
  if (!open && trainer->hello.launch.empty()) --strangers_;
  if (!open && !trainer->hello.launch.empty()) on(trainer, protocol::Leave{true});
  advance();
  return open;
}

void Keeper::dispatch(const TrainerPtr& trainer, std::string_view bytes, Descriptors descriptors) {
  if (!std::exchange(trainer->greeted, true)) {
    if (bytes != protocol::greeting()) throw Error("it runs ", bytes.substr(0, 100));
    return;
  }
  ++trainer->heard;
  protocol::ToKeeper message = protocol::read_from_rank(bytes);
  if (trainer->gone) return;
  if (!std::holds_alternative<protocol::Inquire>(message) &&
      std::holds_alternative<protocol::Hello>(message) != trainer->hello.launch.empty())
    throw Error("it did not begin with one hello");
  std::visit(
      [&]<class Message>(Message& content) {
        if constexpr (std::is_same_v<Message, protocol::Submit>) {
          this->on(trainer, std::move(content), std::move(descriptors));
        } else {
          this->on(trainer, content);
        }
      },
      message);
}

Keeper::LaunchPtr Keeper::launch_of(const Trainer& trainer) const {
  const auto found = std::ranges::find_if(launches_, [&](const LaunchPtr& launch) {
    return launch->phase == Phase::running && launch->hello.launch == trainer.hello.launch;
  });
  return found == launches_.end() ? nullptr : *found;
}

void Keeper::on(const TrainerPtr& trainer, const protocol::Hello& hello) {
  if (hello.launch.empty()) throw Error("it named no launch");
  --strangers_;
  trainer->hello = hello;
  trainer->persister = spawn_persister(*system_, store_, folder_id_, log_.as("persister", hello.rank));
  if (!launch_of(*trainer)) launches_.push_back(std::make_shared<Launch>(Launch{hello}));
  launch_of(*trainer)->trainers.push_back(trainer);
  trainer->tell(protocol::Answer{trainer->heard});
}

void Keeper::on(const TrainerPtr& trainer, const protocol::Settle& /*settle*/) {
  settling_.push_back({trainer, trainer->heard, Clock::now()});
}

void Keeper::on(const TrainerPtr& trainer, const protocol::TakeLead& /*take_lead*/) {
  launch_of(*trainer)->leads = true;
  lead(trainer, trainer->heard);
}

void Keeper::lead(const TrainerPtr& trainer, int64_t message) {
  if (trainer->gone) return;
  request(committer_, Lead{trainer->hello.launch}, [this, trainer, message](const Reply<Lead>& reply) {
    if (reply.value || reply.error) return trainer->tell(protocol::Answer{message, reply.error_text()});
    loop_.after(kLeaseRetry, [this, trainer, message] { lead(trainer, message); });
  });
}

void Keeper::on(const TrainerPtr& trainer, protocol::Submit submit, Descriptors descriptors) {
  const LaunchPtr launch = launch_of(*trainer);
  const bool durable = submit.durable;
  launch->agreed = std::max(launch->agreed, submit.agreed);
  Held& held = trainer->accept(std::move(submit), std::move(descriptors.at(0)));
  if (durable) write(launch, trainer, held);
}

void Keeper::write(const LaunchPtr& launch, const TrainerPtr& trainer, Held& held) {
  held.persisted = true;
  held.writing_since = Clock::now();
  ++launch->writes;
  request(trainer->persister, Persist{held.snapshot, held.buffer},
          [this, launch, trainer, save = held.snapshot->save](const Reply<Persist>& reply) {
            --launch->writes;
            launch->new_receipts = true;
            Held* written = trainer->find(save.number);
            const bool discarded = written == nullptr;
            if (!discarded) written->writing_since.reset();
            if (reply.error && !discarded) written->persisted = false;
            if (!reply.error && !discarded && trainer->hello.rank == 0) launch->awaited = save;
            // Its files may have appeared after the committer cleared the save.
            if (discarded && launch->leads) request(committer_, DiscardSave{save.id()}, [](const auto&) {});
            trainer->tell(protocol::Written{save.number, reply.error_text()});
          });
}

void Keeper::on(const TrainerPtr& trainer, const protocol::Discard& discard) {
  const LaunchPtr launch = launch_of(*trainer);
  if (Held* held = trainer->find(discard.number)) held->snapshot.reset();
  if (trainer->hello.rank != 0) return;
  if (launch->awaited && launch->awaited->number == discard.number) launch->awaited.reset();
  request(committer_, DiscardSave{SaveInfo{trainer->hello.launch, discard.number}.id()}, [](const auto&) {});
}

void Keeper::on(const TrainerPtr& trainer, const protocol::MoveAside& move) {
  request(committer_, SetAside{move.step}, [trainer, message = trainer->heard](const Reply<SetAside>& reply) {
    trainer->tell(protocol::Answer{message, reply.error_text(), reply.value});
  });
}

void Keeper::on(const TrainerPtr& trainer, const protocol::Borrow& borrow) {
  protocol::Answer answer{trainer->heard};
  std::vector<int> descriptors;
  for (const LaunchPtr& launch : launches_) {
    if (launch->phase == Phase::ended) launch->lend(borrow.save_id, answer.files, descriptors);
  }
  trainer->tell(answer, descriptors);
}

void Keeper::on(const TrainerPtr& /*trainer*/, const protocol::Release& /*release*/) {
  std::erase_if(launches_, [](const LaunchPtr& launch) { return launch->phase == Phase::ended; });
}

void Keeper::on(const TrainerPtr& trainer, const protocol::Leave& leave) {
  if (trainer->gone) return;
  const LaunchPtr launch = launch_of(*trainer);
  trainer->gone = true;
  if (!leave.died) return;
  launch->died = true;
  log_.as("keeper", trainer->hello.rank).write({Level::warning, "died", "the trainer died"});
  // Each is told, since the dead rank may have been the one that served the job's store.
  for (const TrainerPtr& other : launch->trainers)
    other->tell(protocol::Left{trainer->hello.rank, trainer->last_number, true});
}

void Keeper::on(const TrainerPtr& asker, const protocol::Inquire& /*inquire*/) {
  protocol::Answer answer{asker->heard};
  if (!launches_.empty()) {
    for (const TrainerPtr& trainer : launches_.back()->trainers) answer.trainers.push_back(trainer->report());
  }
  asker->tell(answer);
}

void Keeper::rescue(const LaunchPtr& launch) {
  for (const int64_t number : launch->worth_rescuing()) {
    for (const TrainerPtr& trainer : launch->trainers) {
      Held* held = trainer->find(number);
      if (held == nullptr || held->persisted) continue;
      held->snapshot->save.rescued = true;
      write(launch, trainer, *held);
    }
  }
}

void Keeper::try_commit(const LaunchPtr& launch) {
  if (!launch->awaited || launch->commit_requested || !std::exchange(launch->new_receipts, false)) return;
  launch->commit_requested = true;
  request(committer_, TryCommit{launch->awaited->id()},
          [this, launch, number = launch->awaited->number](const Reply<TryCommit>& reply) {
            launch->commit_requested = false;
            if (!reply.value && !reply.error) return;
            if (launch->awaited && launch->awaited->number == number) launch->awaited.reset();
            if (reply.error) log_.as("committer", std::nullopt).write({Level::error, "failed", reply.error_text()});
            if (const Trainer* spokesman = launch->spokesman())
              spokesman->tell(protocol::Outcome{number, reply.error_text(), reply.value.value_or(SaveFigures())});
            request(committer_, EmptyTrash{}, [](const auto&) {});
          });
}

void Keeper::sweep(const LaunchPtr& launch) {
  swept_ = Clock::now();
  const bool closed = !launch->died || launch->has_every_rank();
  request(committer_, Sweep{launch->hello.launch, closed && launch->leads, launch->hello.standalone},
          [this, launch](const auto&) {
            if (std::exchange(launch->phase, Phase::ended) == Phase::ended) return;
            for (const TrainerPtr& trainer : launch->trainers) {
              trainer->persister = {};
              std::erase_if(trainer->slots, [&](const auto& slot) { return !launch->died || !slot.second.persisted; });
            }
            const bool holds_nothing =
                std::ranges::all_of(launch->trainers, [](const TrainerPtr& trainer) { return trainer->slots.empty(); });
            const bool lingers = launch->died && !launch->hello.standalone && !holds_nothing;
            // A job that was refused the folder must not cut short what an earlier one left.
            if (lingers || launches_.size() == 1)
              linger_until_ = Clock::now() + to_duration(lingers ? launch->hello.linger_seconds : 0);
            if (lingers) return;
            launches_.remove(launch);
            if (should_exit()) return;  // The trainers learn from the hang-up that the keeper is gone.
            for (const TrainerPtr& trainer : launch->trainers) trainer->channel->hang_up();
          });
}

void Keeper::advance(const LaunchPtr& launch) {
  const bool dismissed =
      terminated_ && Clock::now() > *terminated_ + kGrace && launch->writes == 0 && requests_ == 0 && !launch->awaited;
  if (launch->phase == Phase::running && (launch->spokesman() == nullptr || dismissed)) {
    launch->phase = Phase::writing;
    if (launch->leads) request(committer_, WindDown{}, [](const auto&) {});
    if (launch->died && launch->spokesman() == nullptr) rescue(launch);
    // Trainers that live on start another keeper when they next need one.
    if (dismissed) launch->leads = false;
    for (const TrainerPtr& trainer : launch->trainers) {
      if (!std::exchange(trainer->gone, true)) trainer->channel->hang_up();
    }
  }
  if (launch->phase == Phase::running) try_commit(launch);
  if (launch->phase == Phase::writing && launch->writes == 0 && requests_ == 0) {
    launch->phase = Phase::sweeping;
    sweep(launch);
  }
}

bool Keeper::answer_if_settled(const Waiter& waiter) {
  for (const LaunchPtr& earlier : launches_) {
    if (earlier->hello.launch == waiter.trainer->hello.launch) break;
    if (earlier->phase == Phase::ended) continue;
    if (earlier->phase != Phase::running || Clock::now() < waiter.since + kGrace) return false;
    waiter.trainer->tell(
        protocol::Answer{waiter.message, concat("another job on this machine is using ", store_->locate(""),
                                                ". Stop or close it, or use another folder")});
    return true;
  }
  waiter.trainer->tell(protocol::Answer{waiter.message});
  return true;
}

bool Keeper::should_exit() const {
  const bool all_ended =
      std::ranges::all_of(launches_, [](const LaunchPtr& launch) { return launch->phase == Phase::ended; });
  return all_ended && requests_ == 0 && (terminated_ || (strangers_ == 0 && Clock::now() >= linger_until_));
}

bool Keeper::folder_is_gone() const {
  try {
    return !has_folder_id(*store_, folder_id_);
  } catch (const IoError&) {
    return false;
  }
}

void Keeper::advance() {
  for (const LaunchPtr& launch : launches_) advance(launch);
  std::erase_if(settling_, [this](const Waiter& waiter) { return answer_if_settled(waiter); });
  if (should_exit()) return loop_.stop();

  const bool lingering =
      std::ranges::all_of(launches_, [](const LaunchPtr& launch) { return launch->phase == Phase::ended; });
  const bool awaits_other_nodes = std::ranges::any_of(launches_, [](const LaunchPtr& launch) {
    return launch->phase == Phase::running && launch->awaited && !launch->has_every_rank();
  });
  if (lingering && !launches_.empty() && requests_ == 0 && Clock::now() > swept_ + kSweepInterval) {
    swept_ = Clock::now();
    if (folder_is_gone()) return loop_.stop();
    // Whichever node writes the last receipt of a dead launch commits it.
    if (!launches_.back()->has_every_rank()) sweep(launches_.back());
  }
  const bool urgent = awaits_other_nodes || terminated_ || !settling_.empty();
  if ((!urgent && !lingering) || std::exchange(tick_pending_, true)) return;
  loop_.after(urgent ? kTick : 5 * kTick, [this] {
    tick_pending_ = false;
    for (const LaunchPtr& launch : launches_) launch->new_receipts = true;
    advance();
  });
}

}  // namespace stillframe
