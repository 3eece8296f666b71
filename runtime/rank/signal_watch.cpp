#include "runtime/rank/signal_watch.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

#include "core/error.hpp"

namespace stillframe {
namespace {

constexpr size_t kMaxWatches = 32;

struct Registry {
  std::mutex mutex;
  std::atomic<pid_t> owner = 0;
  std::array<std::atomic<int>, kMaxWatches> pipes{};
  std::array<struct sigaction, NSIG> earlier{};
  std::array<int, NSIG> watchers{};
};

Registry& registry() {
  static Registry instance;
  return instance;
}

void on_signal(int number, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const struct sigaction& earlier = registry().earlier[number];
  if (::getpid() != registry().owner) {  // A forked child has no save to make.
    ::sigaction(number, &earlier, nullptr);
    std::ignore = ::raise(number);
  } else {
    const auto byte = static_cast<char>(number);
    for (const std::atomic<int>& pipe : registry().pipes) {
      if (const int fd = pipe; fd != 0) std::ignore = ::write(fd, &byte, 1);
    }
    if (earlier.sa_handler != SIG_DFL && earlier.sa_handler != SIG_IGN) {
      (earlier.sa_flags & SA_SIGINFO) != 0 ? earlier.sa_sigaction(number, info, context) : earlier.sa_handler(number);
    }
  }
  errno = saved_errno;
}

}  // namespace

SignalWatch::SignalWatch(std::vector<int> signals) : signals_(std::move(signals)) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) throw Error("cannot create a pipe: ", system_message());
  read_end_ = Descriptor(ends[0]);
  write_end_ = Descriptor(ends[1]);
  Registry& all = registry();
  const std::scoped_lock lock(all.mutex);
  auto* const free = std::ranges::find_if(all.pipes, [](const std::atomic<int>& pipe) { return pipe == 0; });
  if (free == all.pipes.end()) throw Error("at most ", kMaxWatches, " open Checkpointers can have save.on_signals");
  *free = write_end_.get();
  all.owner = ::getpid();
  for (const int number : signals_) {
    if (all.watchers[number]++ > 0) continue;
    struct sigaction& earlier = all.earlier[number];
    ::sigaction(number, nullptr, &earlier);
    struct sigaction action{};
    action.sa_sigaction = on_signal;
    action.sa_flags =
        SA_SIGINFO | SA_ONSTACK | (earlier.sa_handler == SIG_DFL ? SA_RESTART : earlier.sa_flags & SA_RESTART);
    ::sigaction(number, &action, nullptr);
  }
}

SignalWatch::~SignalWatch() {
  Registry& all = registry();
  const std::scoped_lock lock(all.mutex);
  for (const int number : signals_) {
    struct sigaction current{};
    ::sigaction(number, nullptr, &current);
    if (--all.watchers[number] == 0 && current.sa_sigaction == on_signal)
      ::sigaction(number, &all.earlier[number], nullptr);
  }
  for (std::atomic<int>& pipe : all.pipes) {
    if (pipe == write_end_.get()) pipe = 0;
  }
}

int SignalWatch::take() {
  int taken = 0;
  for (char number = 0; ::read(read_end_.get(), &number, 1) == 1;) {
    if (std::ranges::count(signals_, number) != 0) taken = static_cast<unsigned char>(number);
  }
  return taken;
}

void die_as_by_default(int signal) {
  if (registry().earlier[signal].sa_handler != SIG_DFL) return;
  std::ignore = std::signal(signal, SIG_DFL);
  ::kill(::getpid(), signal);
}

}  // namespace stillframe
