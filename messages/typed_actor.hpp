#pragma once

#include <caf/actor_system.hpp>
#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/typed_actor.hpp>
#include <caf/typed_event_based_actor.hpp>
#include <stdexcept>

#include "messages/interfaces.hpp"

// Messages never leave their process, so CAF need not serialise them.
template <stillframe::Request R>
struct caf::allowed_unsafe_message_type<R> : std::true_type {};
template <stillframe::Request R>
struct caf::allowed_unsafe_message_type<stillframe::Reply<R>> : std::true_type {};

namespace stillframe {
namespace actor_detail {

// Spawning makes the calling thread hold CAF's logger, and the system's destructor waits for that.
inline void let_go_of_system() { caf::logger::set_current_actor_system(nullptr); }

template <class R, class State>
auto handler_for(std::shared_ptr<State> state) {
  return [state = std::move(state)](const R& request) -> Reply<R> {
    try {
      return {state->handle(request), nullptr};
    } catch (...) {
      return {{}, std::current_exception()};
    }
  };
}

// Only an actor can wait for a reply, so each request from plain code gets a short-lived one.
template <class R, class Handle>
auto mailbox_for(caf::actor_system& system, const Handle& handle) {
  return [&system, handle](R request, std::function<void(Reply<R>)> on_reply) {
    auto ask = [request = std::move(request), on_reply = std::move(on_reply)](caf::event_based_actor* self,
                                                                              const Handle& to) {
      self->request(to, caf::infinite, request)
          .then([on_reply](const Reply<R>& reply) { on_reply(reply); },
                [on_reply](const caf::error&) {
                  on_reply({{}, std::make_exception_ptr(std::runtime_error("an actor has stopped"))});
                });
    };
    system.spawn(std::move(ask), handle);  // With no argument, CAF 0.17 dereferences a null pointer.
    let_go_of_system();
  };
}

}  // namespace actor_detail

/// Starts a typed CAF actor whose behaviour is `state->handle(request)`. It gets a thread of its own,
/// because every stillframe actor blocks on devices, disks or peers.
template <class State, class... Requests>
void start_actor(caf::actor_system& system, const std::shared_ptr<State>& state, Actor<Requests...>& address) {
  using Handle = caf::typed_actor<typename caf::replies_to<Requests>::template with<Reply<Requests>>...>;
  const Handle handle = system.spawn<caf::detached>(
      [](const std::shared_ptr<State>& own) ->
      typename Handle::behavior_type { return {actor_detail::handler_for<Requests>(own)...}; },
      state);
  actor_detail::let_go_of_system();
  address = Actor<Requests...>(actor_detail::mailbox_for<Requests>(system, handle)...);
}

}  // namespace stillframe
