#pragma once

#include <functional>
#include <memory>

#include "core/basics.hpp"
#include "core/text.hpp"

namespace stillframe {

/// Runs callbacks one at a time on the thread that calls `run`. Any thread may add them.
class EventLoop : Immovable {
 public:
  using Task = std::function<void()>;

  EventLoop();
  ~EventLoop();

  /// Returns after `stop`.
  void run();
  void stop();

  void post(Task task);
  void after(Clock::duration delay, Task task);
  /// Calls `on_ready` whenever `fd` is readable, until it returns false. Watches a duplicate of `fd`.
  void while_readable(int fd, std::function<bool()> on_ready);
  /// Calls `task` at the first SIGTERM, SIGINT or SIGHUP, and ignores later ones.
  void on_termination(Task task);

 private:
  struct Context;
  std::unique_ptr<Context> context_;
};

}  // namespace stillframe
