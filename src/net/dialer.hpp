// Connects to one listener that may have several addresses.
#pragma once

#include <functional>
#include <vector>

#include "net/handshake.hpp"
#include "net/routes.hpp"

namespace unisono::tcp {

/// Tries the addresses in order of preference, with a delay between those that are not raced, and
/// retries with new sockets until it is destroyed.
class Dialer {
 public:
  using State = Handshake::State;
  using ConnectHandler = std::function<void(std::unique_ptr<os::PolledSocket> connection)>;

  /// `on_connect` receives each authenticated connection to `peer`, and may destroy the Dialer.
  Dialer(os::Poller& poller, const Routes& routes, Credentials credentials, int peer, Instant start,
         ConnectHandler on_connect);

  /// Also abandons connections that are accepted but not answered, as by a proxy with no upstream.
  /// The default is to wait without limit, since the peer may be a stopped process.
  void enable_answer_timeout() { has_answer_timeout_ = true; }

  /// Starts and abandons attempts, and returns when it should next be called.
  Instant process_timers(Instant now);

  /// Whether the last attempt at every address ended in `state`.
  [[nodiscard]] bool have_all_ended(State state) const;
  [[nodiscard]] bool has_any_ended(State state) const;
  /// Whether a connection has been accepted and its handshake is incomplete, at an address that has
  /// not rejected the previous attempt.
  [[nodiscard]] bool is_awaiting_answer() const;
  /// "10.0.0.2:4000 (connection refused), ..."
  [[nodiscard]] std::string describe_attempts() const;

 private:
  struct Attempt {
    os::Address address;
    Instant deadline;  // The time of the next start or, while connecting, of the timeout.
    Millis retry_delay{2};
    std::optional<Instant> connected_at = std::nullopt;
    std::unique_ptr<Handshake> handshake = nullptr;
    State outcome = State::connecting;
    std::string failure = "no answer";
  };

  void start_attempt(Attempt& attempt, Instant now);
  Instant check_answer_timeout(Attempt& attempt, Instant now);
  void finish_attempt(Attempt& attempt);
  void schedule_retry(Attempt& attempt, State outcome, std::string failure);

  os::Poller& poller_;
  Credentials credentials_;
  int peer_;
  ConnectHandler on_connect_;
  bool has_answer_timeout_ = false;
  std::vector<Attempt> attempts_;
};

}  // namespace unisono::tcp
