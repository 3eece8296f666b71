#include "runtime/keeper/channel.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "core/error.hpp"
#include "storage/pickle_writer.hpp"

namespace stillframe {
namespace {

// A message is its length, its number of descriptors, and its bytes.
constexpr size_t kFieldBytes = 4;
constexpr size_t kHeaderBytes = 2 * kFieldBytes;

constexpr int kPollMilliseconds = 100;

struct Envelope : Immovable {
  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int) * Channel::kMaxDescriptors)> control{};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};

  explicit Envelope(std::span<char> bytes) : data{bytes.data(), bytes.size()} {}

  void attach(std::span<const int> descriptors) {
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::ranges::copy(std::as_bytes(descriptors), reinterpret_cast<std::byte*>(CMSG_DATA(rights)));
    header.msg_controllen = descriptors.empty() ? 0 : CMSG_SPACE(descriptors.size_bytes());
  }

  std::vector<int> attached() const {
    const cmsghdr* rights = CMSG_FIRSTHDR(&header);
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) return {};
    std::vector<int> descriptors((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(descriptors.data(), CMSG_DATA(rights), descriptors.size() * sizeof(int));
    return descriptors;
  }
};

template <class Call>
Descriptor open_socket(const std::string& name, const Call& bind_or_connect) {
  Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!socket) throw Error("cannot create a socket: ", system_message());
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  if (bind_or_connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), size) == 0) return socket;
  if (errno == EADDRINUSE || errno == ECONNREFUSED || errno == EINTR) return {};
  throw Error("cannot reach the keeper's socket: ", system_message());
}

}  // namespace

Channel::Channel(Descriptor socket, Clock::duration send_timeout)
    : socket_(std::move(socket)), send_timeout_(send_timeout) {}

bool Channel::send(std::string_view message, const std::vector<int>& descriptors) {
  std::string frame;
  append_little_endian(frame, message.size(), kFieldBytes);
  append_little_endian(frame, descriptors.size(), kFieldBytes);
  frame += message;
  const std::scoped_lock lock(send_mutex_);
  const auto deadline = Clock::now() + send_timeout_;
  for (std::span rest(frame); !rest.empty();) {
    Envelope envelope(rest);
    envelope.attach(rest.size() == frame.size() ? descriptors : std::span<const int>());
    const ssize_t sent = ::sendmsg(socket_.get(), &envelope.header, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent < 0 && (errno == EAGAIN || errno == EINTR) && Clock::now() < deadline) {
      pollfd writable{socket_.get(), POLLOUT, 0};
      ::poll(&writable, 1, kPollMilliseconds);
      continue;
    }
    if (sent < 0) {
      hang_up();  // Half a message would garble all that follow.
      return false;
    }
    rest = rest.subspan(sent);
  }
  return true;
}

bool Channel::read_available() {
  std::array<char, 65536> chunk{};
  while (true) {
    Envelope envelope(chunk);
    const ssize_t count = ::recvmsg(socket_.get(), &envelope.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (count <= 0) return count < 0 && (errno == EAGAIN || errno == EINTR);
    for (const int fd : envelope.attached()) descriptors_.emplace_back(fd);
    received_.append(chunk.data(), count);
  }
}

bool Channel::receive(const OnMessage& on_message) {
  const bool open = read_available();
  while (received_.size() >= kHeaderBytes) {
    const size_t bytes = little_endian(Bytes(received_).first(kFieldBytes));
    const size_t count = little_endian(Bytes(received_).subspan(kFieldBytes, kFieldBytes));
    if (received_.size() < kHeaderBytes + bytes) break;
    if (count > descriptors_.size()) return false;
    std::vector<Descriptor> descriptors;
    for (; descriptors.size() < count; descriptors_.pop_front()) descriptors.push_back(std::move(descriptors_.front()));
    const std::string message = received_.substr(kHeaderBytes, bytes);
    received_.erase(0, kHeaderBytes + bytes);
    on_message(message, std::move(descriptors));
  }
  return open;
}

void Channel::hang_up() { ::shutdown(socket_.get(), SHUT_RDWR); }

Descriptor listen_at(const std::string& name) {
  Descriptor socket = open_socket(name, ::bind);
  if (socket && ::listen(socket.get(), SOMAXCONN) != 0) throw Error("cannot listen on a socket: ", system_message());
  return socket;
}

Descriptor connect_to(const std::string& name) { return open_socket(name, ::connect); }

PeerIdentity identify_peer(int socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  const bool known = ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0;
  return {peer.pid, known && peer.uid == ::geteuid()};
}

}  // namespace stillframe
