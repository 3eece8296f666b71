#pragma once

#include <map>

#include "actors/shared_buffer.hpp"
#include "runtime/keeper/channel.hpp"
#include "runtime/keeper/event_loop.hpp"
#include "runtime/keeper/keeper_options.hpp"
#include "runtime/keeper/protocol.hpp"
#include "runtime/rank/patience.hpp"
#include "storage/persist.hpp"

namespace stillframe {

/// One connection to the node's keeper, which it starts if there is none. Once lost, it stays lost.
class KeeperLink : Immovable {
 public:
  struct Callbacks {
    /// For everything but answers.
    std::function<void(const protocol::ToRank&)> on_message;
    std::function<void()> on_lost;
  };
  struct Answered {
    protocol::Answer answer;
    std::vector<Descriptor> descriptors;
  };

  /// The callbacks run on `loop`.
  static std::shared_ptr<KeeperLink> join(EventLoop& loop, const std::string& executable, const KeeperOptions& options,
                                          const protocol::Hello& hello, const Patience& patience,
                                          const Callbacks& callbacks);
  KeeperLink(Descriptor socket, const Patience& patience);

  bool lost();
  /// Returns the message's count, or 0 if the keeper is gone.
  int64_t tell(const protocol::ToKeeper& message, const std::vector<int>& descriptors = {});
  /// Throws the keeper's error, if it answers with one.
  Answered ask(const protocol::ToKeeper& message, const Patience& patience, std::string_view activity);
  bool submit(const Snapshot& snapshot, const SharedBuffer& buffer, protocol::Submit message);
  void await_hang_up(const Patience& patience);
  void hang_up() { channel_.hang_up(); }

 private:
  bool hear(const Callbacks& callbacks);
  bool greet(const protocol::Hello& hello, const Patience& patience);

  Channel channel_;
  std::mutex send_mutex_;
  int64_t sent_ = 0;
  SharedPlan sent_plan_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::string> greeting_;
  bool joined_ = false;
  bool lost_ = false;
  std::map<int64_t, Answered> answers_;
};

}  // namespace stillframe
