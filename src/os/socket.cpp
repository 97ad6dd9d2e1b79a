#include "os/socket.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "os/socket_calls.hpp"
#include "os/system.hpp"

namespace unisono::os {
namespace {

constexpr int keep_alive_idle_seconds = 5;
constexpr int unresponsive_timeout_seconds = 15;

struct SocketAddress {
  explicit SocketAddress(const Address& address) {
    const char* host = address.host.c_str();
    const int status =
        is_ipv6(address.host)
            ? uv_ip6_addr(host, address.port, reinterpret_cast<sockaddr_in6*>(&storage))
            : uv_ip4_addr(host, address.port, reinterpret_cast<sockaddr_in*>(&storage));
    if (status < 0)
      throw_error(ErrorKind::invalid_argument, "'{}' is not a numeric IP address", address.host);
    size = is_ipv6(address.host) ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
  }

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_storage storage{};
  socklen_t size = 0;
};

uv_os_sock_t to_native(std::intptr_t handle) { return static_cast<uv_os_sock_t>(handle); }

template <class Value>
void set_option(std::intptr_t handle, int level, int option, Value value) {
  setsockopt(to_native(handle), level, option, reinterpret_cast<const char*>(&value), sizeof value);
}

template <class Call>
Address query_address(Call call, std::intptr_t handle) {
  sockaddr_in6 address{};  // The port has the same offset in both families.
  socklen_t size = sizeof address;
  call(to_native(handle), reinterpret_cast<sockaddr*>(&address), &size);
  return {native::format_host(reinterpret_cast<sockaddr*>(&address)), ntohs(address.sin6_port)};
}

// The status of the last call that failed, or 0 if it only would have blocked.
int get_failure_status() { return native::would_block() ? 0 : get_last_error(); }

IoResult to_io_result(std::ptrdiff_t byte_count) {
  if (byte_count >= 0) return static_cast<std::size_t>(byte_count);
  if (const int status = get_failure_status(); status != 0) return std::unexpected(status);
  return 0;
}

}  // namespace

bool is_connection_refused(int status) { return status == UV_ECONNREFUSED; }

bool is_end_of_stream(int status) { return status == UV_EOF; }

bool is_closed_by_peer(int status) {
  return status == UV_EOF || status == UV_ECONNRESET || status == UV_EPIPE ||
         status == UV_ECONNABORTED;
}

Socket::Socket(Socket&& other) noexcept
    : handle_(std::exchange(other.handle_, -1)),
      status_(other.status_),
      fork_guard_(other.fork_guard_),
      filter_(std::move(other.filter_)) {}

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(handle_, other.handle_);
  std::swap(status_, other.status_);
  std::swap(fork_guard_, other.fork_guard_);
  std::swap(filter_, other.filter_);
  return *this;
}

Socket::~Socket() {
  if (handle_ == -1 || fork_guard_.is_forked()) return;
  close_unforked(handle_, [this] { native::close(to_native(handle_)); });
}

Socket Socket::open(int family) {
  Socket socket;
  socket.handle_ = open_unforked([&] {
    const auto handle = native::open(family);
    if (handle == -1) socket.status_ = get_last_error();
    return handle;
  });
  return socket;
}

void Socket::bind(const Address& address) const {
  const SocketAddress endpoint(address);
  int status = status_;
  if (status == 0 && ::bind(to_native(handle_), endpoint.get(), endpoint.size) != 0)
    status = get_last_error();
  check_status(status, "listen on " + address.to_string());
}

Socket Socket::listen(Address address) {
  if (address.host.empty()) address.host = open(AF_INET6) ? "::" : "0.0.0.0";
  Socket socket = open(is_ipv6(address.host) ? AF_INET6 : AF_INET);
  set_option(socket.handle_, SOL_SOCKET, native::listener_option, 1);
  if (is_ipv6(address.host)) set_option(socket.handle_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  socket.bind(address);
  if (::listen(to_native(socket.handle_), SOMAXCONN) != 0) {
    const int status = get_last_error();
    check_status(status, "listen on " + address.to_string());
  }
  return socket;
}

Socket Socket::connect(const Address& address) {
  const SocketAddress endpoint(address);
  Socket socket = open(endpoint.storage.ss_family);
  if (!socket) return socket;
  socket.set_connection_options();
  if (::connect(to_native(socket.handle_), endpoint.get(), endpoint.size) != 0)
    socket.status_ = get_failure_status();
  return socket;
}

Socket Socket::accept() const {
  Socket socket;
  socket.handle_ = open_unforked([&] {
    const auto handle = native::accept(to_native(handle_));
    if (handle == -1) socket.status_ = get_failure_status();
    return handle;
  });
  if (socket) socket.set_connection_options();
  return socket;
}

// The kernel answers keep-alives for a stopped process, so they fail only for an unreachable host.
void Socket::set_connection_options() const {
  set_option(handle_, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(handle_, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(handle_, IPPROTO_TCP, native::keep_alive_options[0], keep_alive_idle_seconds);
  set_option(handle_, IPPROTO_TCP, native::keep_alive_options[1], 2);
  set_option(handle_, IPPROTO_TCP, native::keep_alive_options[2], 6);
  if (native::retransmission_option != 0)
    set_option(handle_, IPPROTO_TCP, native::retransmission_option, unresponsive_timeout_seconds);
}

bool Socket::is_peer_unresponsive() const {
  return native::is_peer_unresponsive(to_native(handle_), unresponsive_timeout_seconds);
}

bool Socket::is_peer_local_user() const {
  const Address local = get_local_address();
  const Address peer = get_peer_address();
  return (is_loopback(peer.host) || peer.host == local.host) &&
         native::is_owned_by_user(peer, local);
}

void Socket::reset_on_close() const { set_option(handle_, SOL_SOCKET, SO_LINGER, ::linger{1, 0}); }

Address Socket::get_local_address() const { return query_address(getsockname, handle_); }

Address Socket::get_peer_address() const { return query_address(getpeername, handle_); }

int Socket::get_status() const {
  if (status_ != 0 || handle_ == -1) return status_;
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(to_native(handle_), SOL_SOCKET, SO_ERROR, reinterpret_cast<char*>(&error), &size);
  return uv_translate_sys_error(error);
}

IoResult Socket::send_unfiltered(ConstBytes head, ConstBytes tail) const {
  return to_io_result(native::send(to_native(handle_), head, tail));
}

IoResult Socket::receive_unfiltered(Bytes buffer) const {
  const auto byte_count = native::receive(to_native(handle_), buffer);
  if (byte_count == 0) return std::unexpected(UV_EOF);
  return to_io_result(byte_count);
}

bool Socket::wait(Interest interest, Millis timeout) const {
  return native::wait(to_native(handle_), interest,
                      static_cast<int>(std::min(timeout, Millis(60'000)).count()));
}

void Socket::finish_sending() const { ::shutdown(to_native(handle_), native::shut_down_sending); }

}  // namespace unisono::os
