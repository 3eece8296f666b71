#pragma once

#include <algorithm>
#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

#include "core/error.hpp"

namespace stillframe {

/// How the trainer waits: up to a deadline, and open to Ctrl-C.
struct Patience {
  static constexpr std::chrono::milliseconds kSlice{50};

  Clock::duration timeout;
  /// Throws if the user has interrupted. It may take the GIL, so no lock is held around it.
  std::function<void()> check_interrupt = [] {};

  Patience lasting(Clock::duration other) const { return {other, check_interrupt}; }
  std::string in_words() const {
    return format_seconds(std::chrono::duration<double>(timeout).count()) + " (timeout_seconds)";
  }

  /// False if the deadline came first.
  template <class Ready>
  bool wait(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, const Ready& ready) const {
    const auto deadline = Clock::now() + timeout;
    while (!changed.wait_until(lock, std::min(deadline, Clock::now() + kSlice), ready)) {
      if (Clock::now() >= deadline) return false;
      lock.unlock();
      check_interrupt();
      lock.lock();
    }
    return true;
  }

  /// For what gives no notice. False if the deadline came first.
  template <class Ready>
  bool poll(const Ready& ready) const {
    const auto start = Clock::now();
    while (!ready()) {
      const auto waited = Clock::now() - start;
      if (waited >= timeout) return false;
      std::this_thread::sleep_for(std::clamp<Clock::duration>(waited / 16, std::chrono::microseconds(100), kSlice));
      if (waited > kSlice) check_interrupt();
    }
    return true;
  }

  template <class T>
  T get(std::future<T> future, std::string_view activity) const {
    const auto deadline = Clock::now() + timeout;
    while (future.wait_for(kSlice) != std::future_status::ready) {
      if (Clock::now() >= deadline) throw Error(activity, " did not end within ", in_words());
      check_interrupt();
    }
    return future.get();
  }
};

}  // namespace stillframe
