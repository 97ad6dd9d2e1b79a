// The socket calls in which Winsock and POSIX differ.
#pragma once

#include <uv.h>

#include <array>
#include <cstdint>
#include <string>

#include "os/socket.hpp"

namespace unisono::os::native {

/// Both return a non-blocking socket that child processes do not inherit, or -1.
std::intptr_t open(int family);
std::intptr_t accept(uv_os_sock_t listener);
void close(uv_os_sock_t socket);

/// Both return a byte count, or -1.
std::ptrdiff_t send(uv_os_sock_t socket, ConstBytes head, ConstBytes tail);
std::ptrdiff_t receive(uv_os_sock_t socket, Bytes buffer);

/// Returns whether `socket` became ready before the timeout.
bool wait(uv_os_sock_t socket, Interest interest, int milliseconds);

/// Formats an IPv4-mapped IPv6 address as IPv4.
inline std::string format_host(const sockaddr* address) {
  std::array<char, 64> text{};
  uv_ip_name(address, text.data(), text.size());
  const std::string_view host = text.data();
  return std::string(host.starts_with("::ffff:") && host.contains('.') ? host.substr(7) : host);
}

/// Whether nothing has arrived for `timeout_seconds`, despite two retransmissions or probes.
bool is_peer_unresponsive(uv_os_sock_t socket, int timeout_seconds);

/// Whether this user owns the socket of this host that is connected from `source` to `destination`.
/// Always true on systems other than Linux.
bool is_owned_by_user(const Address& source, const Address& destination);

/// Whether the last call failed only because it would have blocked.
bool would_block();

/// The option that lets a listener rebind its port, while other sockets cannot bind it.
extern const int listener_option;
/// The keep-alive options: idle seconds, interval seconds and probe count.
extern const std::array<int, 3> keep_alive_options;
/// The option for the retransmission timeout in seconds, or 0. Linux's TCP_USER_TIMEOUT would also
/// close the connection to a stopped process whose receive buffer is full.
extern const int retransmission_option;
extern const int shut_down_sending;

}  // namespace unisono::os::native
