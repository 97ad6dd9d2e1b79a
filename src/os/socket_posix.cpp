#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <sstream>

#include "os/socket_calls.hpp"

#include "base/text.hpp"

const bool unisono::os::resets_sockets_at_exit = false;

namespace unisono::os::native {
namespace {

#ifdef __APPLE__
constexpr int send_flags = 0;
#else
constexpr int send_flags = MSG_NOSIGNAL;
#endif

// macOS cannot set these flags while it creates the socket. Linux takes the same path.
std::intptr_t configure_socket(int socket) {
  if (socket < 0) return -1;
  fcntl(socket, F_SETFD, FD_CLOEXEC);
  fcntl(socket, F_SETFL, O_NONBLOCK);
#ifdef __APPLE__
  const int enabled = 1;
  setsockopt(socket, SOL_SOCKET, SO_NOSIGPIPE, &enabled, sizeof enabled);
#endif
  return socket;
}

}  // namespace

const int listener_option = SO_REUSEADDR;
const int shut_down_sending = SHUT_WR;
#ifdef __APPLE__
const std::array<int, 3> keep_alive_options{TCP_KEEPALIVE, TCP_KEEPINTVL, TCP_KEEPCNT};
const int retransmission_option = TCP_RXT_CONNDROPTIME;

bool is_peer_unresponsive(int /*socket*/, int /*timeout_seconds*/) { return false; }

bool is_owned_by_user(const Address& /*source*/, const Address& /*destination*/) { return true; }
#else
const std::array<int, 3> keep_alive_options{TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_KEEPCNT};
const int retransmission_option = 0;

bool is_peer_unresponsive(int socket, int timeout_seconds) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  const std::int64_t idle_ms = std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv);
  const int retry_count = std::max(info.tcpi_retransmits, info.tcpi_probes);
  return idle_ms / 1000 >= timeout_seconds && retry_count >= 2;
}

// The tables print an address as 32-bit words. An IPv4-mapped address ends in the IPv4 word.
bool is_owned_by_user(const Address& source, const Address& destination) {
  const auto matches = [](std::string_view field, const Address& address) {
    const std::string bytes = parse_address(address.host).value_or("");
    std::string text;
    for (std::size_t offset = 0; offset < bytes.size(); offset += 4) {
      std::uint32_t word = 0;
      std::memcpy(&word, &bytes[offset], sizeof word);
      text += format_text("{:08X}", word);
    }
    text += format_text(":{:04X}", address.port);
    return field == text || field == "0000000000000000FFFF0000" + text;
  };
  for (const char* path : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream table(path);
    for (std::string line; std::getline(table, line);) {
      std::istringstream stream(line);
      std::array<std::string, 8> fields;  // Index, source, destination, state, 3 others, user ID.
      for (std::string& field : fields) stream >> field;
      // A socket that is no longer established may be listed as root's.
      if (matches(fields[1], source) && matches(fields[2], destination))
        return fields[3] == "01" && fields[7] == std::to_string(geteuid());
    }
  }
  return false;
}
#endif

std::intptr_t open(int family) { return configure_socket(::socket(family, SOCK_STREAM, 0)); }

std::intptr_t accept(int listener) {
  return configure_socket(::accept(listener, nullptr, nullptr));
}

void close(int socket) { ::close(socket); }

std::ptrdiff_t send(int socket, ConstBytes head, ConstBytes tail) {
  std::array<iovec, 2> parts{{{const_cast<std::byte*>(head.data()), head.size()},
                              {const_cast<std::byte*>(tail.data()), tail.size()}}};
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = tail.empty() ? 1 : 2;
  return ::sendmsg(socket, &message, send_flags);
}

std::ptrdiff_t receive(int socket, Bytes buffer) {
  return ::recv(socket, buffer.data(), buffer.size(), 0);
}

bool wait(int socket, Interest interest, int milliseconds) {
  pollfd entry{socket, static_cast<short>(interest == Interest::write ? POLLOUT : POLLIN), 0};
  return poll(&entry, 1, milliseconds) > 0;
}

// macOS returns ENOBUFS for a transient shortage of buffers.
bool would_block() {
  return errno == EAGAIN || errno == EINTR || errno == EINPROGRESS || errno == ENOBUFS;
}

}  // namespace unisono::os::native
