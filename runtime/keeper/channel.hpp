#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "core/basics.hpp"
#include "core/text.hpp"
#include "storage/descriptor.hpp"

namespace stillframe {

/// Messages and file descriptors over a Unix stream socket.
class Channel : Immovable {
 public:
  static constexpr size_t kMaxDescriptors = 250;
  using OnMessage = std::function<void(std::string_view, std::vector<Descriptor>)>;

  Channel(Descriptor socket, Clock::duration send_timeout);

  int descriptor() const { return socket_.get(); }
  /// Returns once the peer can read it, even if this process dies next. False if the peer is gone or
  /// does not read. Any thread may call it.
  bool send(std::string_view message, const std::vector<int>& descriptors = {});
  /// Hands over every whole message that has arrived, without waiting. False once the peer is gone.
  bool receive(const OnMessage& on_message);
  /// Ends the connection for both sides, whatever copies of the socket forked children hold.
  void hang_up();

 private:
  bool read_available();

  Descriptor socket_;
  Clock::duration send_timeout_;
  std::mutex send_mutex_;
  std::string received_;
  std::deque<Descriptor> descriptors_;
};

/// A listening socket in the abstract namespace, or none if the name is taken. Such a socket leaves
/// no file behind, and its name is free again the moment its process dies.
Descriptor listen_at(const std::string& name);
/// A connection, or none if nobody listens.
Descriptor connect_to(const std::string& name);

struct PeerIdentity {
  pid_t pid = 0;
  bool same_user = false;
};
PeerIdentity identify_peer(int socket);

}  // namespace stillframe
