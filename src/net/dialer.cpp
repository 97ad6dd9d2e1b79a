#include "net/dialer.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "os/system.hpp"

namespace unisono::tcp {
namespace {

constexpr Millis attempt_delay{100};
// Some systems drop a SYN where others refuse it. Windows takes two seconds to report a refusal.
constexpr Millis connect_timeout{3000};
constexpr Millis max_retry_delay{250};
// An acceptor sends its greeting at once. The rest may queue behind other clients' TLS handshakes.
constexpr Millis greeting_timeout{1200};
constexpr Millis half_close_timeout{500};
constexpr Millis handshake_timeout{15'000};

}  // namespace

Dialer::Dialer(os::Poller& poller, const Routes& routes, Credentials credentials, int peer,
               Instant start, ConnectHandler on_connect)
    : poller_(poller),
      credentials_(std::move(credentials)),
      peer_(peer),
      on_connect_(std::move(on_connect)) {
  for (const auto& address : routes.addresses) {
    attempts_.push_back({.address = address, .deadline = start});
    if (attempts_.size() >= routes.race_count) start += attempt_delay;
  }
}

Instant Dialer::process_timers(Instant now) {
  Instant next = now + connect_timeout;
  for (Attempt& attempt : attempts_) {
    // A peer that has accepted may be stopped or busy, so there is no timeout by default.
    if (attempt.handshake && attempt.handshake->get_state() == State::authenticating) {
      if (has_answer_timeout_) next = std::min(next, check_answer_timeout(attempt, now));
      continue;
    }
    if (now >= attempt.deadline) {
      if (attempt.handshake) {
        schedule_retry(attempt, State::broken, "no answer");
      } else {
        start_attempt(attempt, now);
      }
    }
    next = std::min(next, attempt.deadline);
  }
  return next;
}

void Dialer::start_attempt(Attempt& attempt, Instant now) {
  os::Socket socket = os::Socket::connect(attempt.address);
  if (const int status = socket.get_status()) {
    return schedule_retry(attempt,
                          os::is_connection_refused(status) ? State::refused : State::broken,
                          os::describe_error(status));
  }
  attempt.deadline = now + connect_timeout;
  attempt.connected_at.reset();
  attempt.handshake = std::make_unique<Handshake>(
      poller_, std::move(socket), Handshake::Role::dialer, credentials_,
      [this, &attempt] { finish_attempt(attempt); }, peer_);
}

// Returns when `attempt` should next be checked.
Instant Dialer::check_answer_timeout(Attempt& attempt, Instant now) {
  Handshake& handshake = *attempt.handshake;
  if (!attempt.connected_at) attempt.connected_at = now;
  const bool has_greeting = handshake.has_peer_greeting();
  if (!handshake.is_half_closed()) {
    attempt.deadline =
        *attempt.connected_at + (has_greeting ? handshake_timeout : greeting_timeout);
  }
  if (now < attempt.deadline) return attempt.deadline;
  if (has_greeting || handshake.is_half_closed()) {
    schedule_retry(attempt, State::unavailable, "it accepted the connection but did not answer");
  } else {
    handshake.half_close();
    attempt.deadline = now + half_close_timeout;
  }
  return attempt.deadline;
}

void Dialer::finish_attempt(Attempt& attempt) {
  const auto handshake = std::move(attempt.handshake);
  if (handshake->get_state() != State::authenticated)
    return schedule_retry(attempt, handshake->get_state(), handshake->get_failure());
  attempt.outcome = State::authenticated;
  attempt.deadline = Clock::now() + max_retry_delay;
  const auto on_connect = on_connect_;
  on_connect(handshake->release());
}

void Dialer::schedule_retry(Attempt& attempt, State outcome, std::string failure) {
  attempt.handshake.reset();
  // A peer that rejects this process soon exits, which must not hide the cause.
  if (attempt.outcome != State::rejected) {
    attempt.outcome = outcome;
    attempt.failure = std::move(failure);
  }
  attempt.deadline = Clock::now() + attempt.retry_delay;
  attempt.retry_delay = std::min(attempt.retry_delay * 2, max_retry_delay);
  // After a failure, the next address starts without its attempt_delay.
  if (Attempt* next = &attempt + 1; next != attempts_.data() + attempts_.size()) {
    if (!next->handshake && next->outcome == State::connecting) next->deadline = Clock::now();
  }
}

bool Dialer::have_all_ended(State state) const {
  return std::ranges::all_of(attempts_,
                             [&](const Attempt& attempt) { return attempt.outcome == state; });
}

bool Dialer::has_any_ended(State state) const {
  return std::ranges::contains(attempts_, state, &Attempt::outcome);
}

bool Dialer::is_awaiting_answer() const {
  return std::ranges::any_of(attempts_, [](const Attempt& attempt) {
    return attempt.handshake && attempt.handshake->get_state() == State::authenticating &&
           attempt.outcome != State::rejected;
  });
}

std::string Dialer::describe_attempts() const {
  std::string text;
  for (const Attempt& attempt : attempts_) {
    text += format_text("{}{} ({})", text.empty() ? "" : ", ", attempt.address.to_string(),
                        attempt.failure);
  }
  return text;
}

}  // namespace unisono::tcp
