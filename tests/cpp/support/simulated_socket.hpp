// One end of a simulated TCP connection, with the error codes of Linux, macOS or Windows.
#pragma once

#include <uv.h>

#include <string>
#include <utility>

#include "base/bytes.hpp"
#include "os/socket.hpp"

namespace unisono::testing {

enum class System : std::uint8_t { gnu_linux, macos, windows };

class SimulatedSocket {
 public:
  explicit SimulatedSocket(System system) : system_(system) {}

  os::IoResult send(ConstBytes bytes) {
    if (!is_broken_) {
      unsent_ += to_string_view(bytes);
      return bytes.size();
    }
    // macOS leaves the pending error for the next read.
    return std::unexpected(system_ == System::macos ? UV_EPIPE : take_error(UV_EPIPE));
  }

  os::IoResult receive(Bytes destination) {
    const std::size_t size = std::min(destination.size(), unread_.size());
    copy_bytes(destination.data(), to_bytes(unread_).data(), size);
    unread_.erase(0, size);
    if (size != 0) return size;
    if (is_broken_) return std::unexpected(take_error(UV_EOF));
    if (has_received_fin_) return std::unexpected(UV_EOF);
    return 0;
  }

  /// The connection times out.
  void time_out() { break_connection(system_ == System::windows ? UV_ECONNABORTED : UV_ETIMEDOUT); }
  /// The process closes the socket or, if `is_killed`, the system does.
  void close(bool is_killed) {
    is_closed_ = true;
    if (!unread_.empty() || (is_killed && system_ == System::windows)) reset();
  }
  /// Discards what is unsent. The peer gets a reset once the network carries one.
  void reset() { break_connection(UV_ECONNRESET); }

  /// Delivers the bytes that this end has sent to `peer`.
  void transmit(SimulatedSocket& peer) {
    if (is_broken_) return peer.has_received_fin_ ? void() : peer.reset();
    if (peer.is_closed_ && !unsent_.empty()) peer.reset();
    if (!peer.is_broken_) peer.unread_ += unsent_;
    unsent_.clear();
    peer.has_received_fin_ |= is_closed_;
  }

 private:
  void break_connection(int error) {
    if (std::exchange(is_broken_, true)) return;
    error_ = error;
    unsent_.clear();
    if (system_ == System::windows) unread_.clear();
  }

  // Windows repeats the error. The others report it once, and then `fallback`.
  int take_error(int fallback) {
    if (system_ == System::windows) return error_;
    return error_ != 0 ? std::exchange(error_, 0) : fallback;
  }

  System system_;
  std::string unsent_;
  std::string unread_;
  int error_ = 0;
  bool is_broken_ = false;
  bool is_closed_ = false;
  bool has_received_fin_ = false;
};

}  // namespace unisono::testing
