// Non-blocking TCP sockets. Failures are libuv status codes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <expected>
#include <memory>
#include <string>
#include <utility>

#include "base/bytes.hpp"
#include "base/time.hpp"
#include "os/fork.hpp"
#include "os/network.hpp"

namespace unisono::os {

/// The number of bytes transferred, which is 0 if the call would block, or a libuv status code.
using IoResult = std::expected<std::size_t, int>;

/// The readiness events to wait for.
enum class Interest : std::uint8_t { none, read, write, read_write };

inline Interest make_interest(bool reads, bool writes) {
  return static_cast<Interest>((reads ? 1 : 0) | (writes ? 2 : 0));
}

bool is_connection_refused(int status);
bool is_end_of_stream(int status);
/// Whether the peer may have closed or reset the connection. macOS and Windows report some timeouts
/// with the same codes.
bool is_closed_by_peer(int status);
/// Whether this system resets the connections of a process that is killed, where others close them.
extern const bool resets_sockets_at_exit;

class Socket {
 public:
  /// Transforms the data of send() and receive(), with the same contract. After a partial send, the
  /// next call must pass the remaining bytes.
  class Filter {
   public:
    virtual ~Filter() = default;
    virtual IoResult send(const Socket& socket, ConstBytes head, ConstBytes tail) = 0;
    virtual IoResult receive(const Socket& socket, Bytes buffer) = 0;
  };

  Socket() = default;
  Socket(Socket&& other) noexcept;
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  /// An empty `address.host` means all interfaces, including IPv6 if available.
  static Socket listen(Address address);
  /// Starts to connect. The socket becomes writable once get_status() has the result.
  static Socket connect(const Address& address);

  explicit operator bool() const { return handle_ != -1; }
  [[nodiscard]] std::intptr_t get_handle() const { return handle_; }
  [[nodiscard]] Address get_local_address() const;
  [[nodiscard]] Address get_peer_address() const;
  [[nodiscard]] std::uint16_t get_port() const { return get_local_address().port; }
  /// 0, or the status code of the failed connect().
  [[nodiscard]] int get_status() const;

  /// Returns an empty socket if no connection is pending. Its get_status() is nonzero on failure.
  [[nodiscard]] Socket accept() const;
  /// Sends a prefix of `head` followed by `tail`.
  [[nodiscard]] IoResult send(ConstBytes head, ConstBytes tail = {}) const {
    return filter_ ? filter_->send(*this, head, tail) : send_unfiltered(head, tail);
  }
  /// The end of the stream is the error UV_EOF.
  [[nodiscard]] IoResult receive(Bytes buffer) const {
    return filter_ ? filter_->receive(*this, buffer) : receive_unfiltered(buffer);
  }
  [[nodiscard]] IoResult send_unfiltered(ConstBytes head, ConstBytes tail = {}) const;
  [[nodiscard]] IoResult receive_unfiltered(Bytes buffer) const;
  void set_filter(std::unique_ptr<Filter> filter) { filter_ = std::move(filter); }
  [[nodiscard]] bool has_filter() const { return filter_ != nullptr; }
  void finish_sending() const;
  /// Makes closing discard unsent data and send a reset.
  void reset_on_close() const;
  /// Whether retransmissions have timed out. Keep-alives are suspended while data is
  /// unacknowledged. Only Linux needs this check; other systems close such a connection.
  [[nodiscard]] bool is_peer_unresponsive() const;
  /// Whether the peer is on this host and, on Linux, a process of this user.
  [[nodiscard]] bool is_peer_local_user() const;
  /// Returns whether the socket became ready within `timeout`. `interest` is read or write.
  bool wait(Interest interest, Millis timeout) const;
  /// In a forked child the socket is closed, and must not be used.
  [[nodiscard]] bool is_forked() const { return fork_guard_.is_forked(); }

 private:
  static Socket open(int family);
  void bind(const Address& address) const;
  void set_connection_options() const;

  std::intptr_t handle_ = -1;
  int status_ = 0;
  ForkGuard fork_guard_;
  std::unique_ptr<Filter> filter_;
};

}  // namespace unisono::os
