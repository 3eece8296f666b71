#include "runtime/keeper/event_loop.hpp"

#include <fcntl.h>

// Boost 1.74's Asio uses std::exchange without including it.
#include <utility>
// clang-format off
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
// clang-format on

namespace stillframe {
namespace {

namespace asio = boost::asio;

struct Watch {
  asio::posix::stream_descriptor descriptor;
  std::function<bool()> on_ready;
};

void await(const std::shared_ptr<Watch>& watch) {
  watch->descriptor.async_wait(asio::posix::descriptor_base::wait_read,
                               [watch](const boost::system::error_code& error) {
                                 if (!error && watch->on_ready()) await(watch);
                               });
}

}  // namespace

struct EventLoop::Context {
  asio::io_context io;
  std::unique_ptr<asio::signal_set> signals;
};

EventLoop::EventLoop() : context_(std::make_unique<Context>()) {}

EventLoop::~EventLoop() = default;

void EventLoop::run() {
  const auto keep_running = asio::make_work_guard(context_->io);
  context_->io.run();
}

void EventLoop::stop() { context_->io.stop(); }

void EventLoop::post(Task task) { asio::post(context_->io, std::move(task)); }

void EventLoop::after(Clock::duration delay, Task task) {
  auto timer = std::make_shared<asio::steady_timer>(context_->io, delay);
  timer->async_wait([timer, task = std::move(task)](const boost::system::error_code& error) {
    if (!error) task();
  });
}

void EventLoop::while_readable(int fd, std::function<bool()> on_ready) {
  await(std::make_shared<Watch>(Watch{{context_->io, ::fcntl(fd, F_DUPFD_CLOEXEC, 0)}, std::move(on_ready)}));
}

void EventLoop::on_termination(Task task) {
  context_->signals = std::make_unique<asio::signal_set>(context_->io, SIGTERM, SIGINT, SIGHUP);
  context_->signals->async_wait([task = std::move(task)](const boost::system::error_code& error, int) {
    if (!error) task();
  });
}

}  // namespace stillframe
