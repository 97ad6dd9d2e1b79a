// Decides whether the end of a TCP link proves that the peer's process has exited.
//
// The data connection cannot: it may be full, and it is reset whenever a process exits with unread
// bytes, just as it is by a peer that has timed out and is still running. So each link has a
// second, nearly idle control connection, which a running rank never closes in an orderly way. It
// also carries one byte for each exclusion notice (see Agreement), so it never fills.
//
// The end of that stream proves the exit, and that every notice has been counted. An error proves
// nothing, with one exception. Windows resets the connections of a killed process, so a pair that
// includes a Windows rank exchanges pings. Each reply grants a lease, during which the replier acts
// on no later notice until it is acknowledged. A connection that fails within a lease cannot have
// timed out.
#pragma once

#include <array>

#include "os/socket.hpp"
#include "transport/link.hpp"

namespace unisono::tcp {

class ExitDetector {
 public:
  enum class State : std::uint8_t {
    connecting,
    connected,
    exited,
    failed,  // The owner must reset the connection: an orderly close would look like an exit.
  };

  /// `resets_at_exit` is true if this system resets the connections of a killed process.
  explicit ExitDetector(bool resets_at_exit) : resets_at_exit_(resets_at_exit) {}

  /// Reads and writes all that it can. `Stream` has os::Socket's send() and receive().
  template <class Stream>
  void poll(Stream& stream, Instant now) {
    if (has_ended()) return;
    os::IoResult count;
    std::array<std::byte, 64> block{};
    while ((count = stream.receive(block)).value_or(0) != 0) {
      for (const char message : to_string_view({block.data(), *count}))
        handle_message(message, now);
    }
    if (!count) return finish(count.error(), now);
    const std::string output = take_output(now);
    if (!output.empty() && stream.send(to_bytes(output)) != output.size()) finish(0, now);
  }

  /// The next poll() announces the notice.
  void queue_notice();
  /// Whether the peer can no longer see this process exit without counting the polled notices.
  [[nodiscard]] bool are_notices_durable(Instant now) const {
    return state_ == State::exited || unacknowledged_count_ == 0 || now >= notices_durable_at_;
  }
  [[nodiscard]] std::uint32_t get_notice_count() const { return notice_count_; }

  /// Whether the next poll() sends a ping.
  [[nodiscard]] bool is_ping_due(Instant now) const;
  /// For a host that has been suspended, which `now` does not count on all systems.
  void expire_lease();

  [[nodiscard]] State get_state() const { return state_; }
  /// The error of the read that ended the detection, or 0.
  [[nodiscard]] int get_read_status() const { return read_status_; }
  [[nodiscard]] bool was_connected() const { return was_connected_; }
  [[nodiscard]] bool has_ended() const { return state_ > State::connected; }

 private:
  void handle_message(char message, Instant now);
  std::string take_output(Instant now);
  void finish(int read_status, Instant now);

  const bool resets_at_exit_;
  State state_ = State::connecting;
  int read_status_ = 0;
  std::string output_;
  bool sent_hello_ = false;
  bool received_hello_ = false;
  bool was_connected_ = false;
  std::uint32_t notice_count_ = 0;

  bool uses_leases_ = false;
  bool awaits_reply_ = false;
  std::uint32_t unacknowledged_count_ = 0;  // Of the notices that this rank has queued.
  std::uint32_t acknowledged_count_ = 0;    // Of `notice_count_`.
  std::optional<Instant> ping_sent_at_;
  std::optional<Instant> lease_expires_at_;          // The lease that the peer has granted.
  std::optional<Instant> granted_lease_expires_at_;  // The lease that this rank has granted.
  Instant notices_durable_at_;
};

}  // namespace unisono::tcp
