#pragma once

#include <future>
#include <tuple>

#include "messages/requests.hpp"

namespace stillframe {

/// The address of a typed actor that answers these requests, one at a time. The actor ends when the
/// last copy of its address does.
template <Request... Requests>
class Actor {
 public:
  template <class R>
  using OnReply = std::function<void(Reply<R>)>;
  template <class R>
  using Mailbox = std::function<void(R, OnReply<R>)>;

  Actor() = default;
  explicit Actor(Mailbox<Requests>... mailboxes) : mailboxes_(std::move(mailboxes)...) {}

  /// `on_reply` runs on one of the actor system's threads, and must not block.
  template <class R>
  void send(R request, std::type_identity_t<OnReply<R>> on_reply) const {
    std::get<Mailbox<R>>(mailboxes_)(std::move(request), std::move(on_reply));
  }

  template <class R>
  std::future<typename R::Result> ask(R request) const {
    auto promise = std::make_shared<std::promise<typename R::Result>>();
    auto future = promise->get_future();
    send(std::move(request), [promise](Reply<R> reply) {
      reply.error ? promise->set_exception(reply.error) : promise->set_value(std::move(reply.value));
    });
    return future;
  }

 private:
  std::tuple<Mailbox<Requests>...> mailboxes_;
};

// In each trainer.
using Resolver = Actor<Resolve>;
using Offloader = Actor<Prepare, Capture, FinishCapture, Fill>;
using Gatherer = Actor<Redistribute>;

// In each node's keeper.
using Persister = Actor<Persist>;
using Committer = Actor<Lead, TryCommit, DiscardSave, SetAside, WindDown, Sweep, EmptyTrash>;

}  // namespace stillframe
