#include "transport/tcp/exit_detector.hpp"

#include <utility>

#include "os/system.hpp"

namespace unisono::tcp {
namespace {

constexpr Millis ping_interval{200};
// The holder's lease is shorter than the grantor's wait, since their clock rates may differ.
constexpr Millis lease_duration = max_notice_delay - Millis(100);

// One byte each.
constexpr char hello_message = 'H';
constexpr char hello_with_reset_message = 'R';  // The sender's system resets at exit.
constexpr char notice_message = 'N';
constexpr char acknowledgement_message = 'A';
constexpr char ping_message = 'P';
constexpr char reply_message = 'L';

}  // namespace

void ExitDetector::queue_notice() {
  output_ += notice_message;
  ++unacknowledged_count_;
  notices_durable_at_ = granted_lease_expires_at_.value_or(Instant());
}

bool ExitDetector::is_ping_due(Instant now) const {
  return uses_leases_ && !awaits_reply_ &&
         (!ping_sent_at_ || now - *ping_sent_at_ >= ping_interval);
}

void ExitDetector::expire_lease() {
  ping_sent_at_.reset();
  if (lease_expires_at_) lease_expires_at_ = Instant();
}

void ExitDetector::handle_message(char message, Instant now) {
  switch (message) {
    case notice_message:
      ++notice_count_;
      break;
    case acknowledgement_message:
      --unacknowledged_count_;
      break;
    case ping_message:
      output_ += reply_message;
      granted_lease_expires_at_ = now + max_notice_delay;
      break;
    case reply_message:
      awaits_reply_ = false;
      lease_expires_at_ = ping_sent_at_ ? *ping_sent_at_ + lease_duration : Instant();
      break;
    default:
      received_hello_ = true;
      uses_leases_ = resets_at_exit_ || message == hello_with_reset_message;
  }
  // From here on the handshake needs no further message, so an immediate exit can be proven.
  if (received_hello_ && (!uses_leases_ || (lease_expires_at_ && granted_lease_expires_at_))) {
    state_ = State::connected;
    was_connected_ = true;
  }
}

// The hello follows the notices that were queued before the connection existed.
std::string ExitDetector::take_output(Instant now) {
  if (!std::exchange(sent_hello_, true))
    output_ += resets_at_exit_ ? hello_with_reset_message : hello_message;
  // Other pairs need none, and an unread byte would turn the peer's exit into a reset.
  for (; uses_leases_ && acknowledged_count_ != notice_count_; ++acknowledged_count_)
    output_ += acknowledgement_message;
  if (is_ping_due(now)) {
    output_ += ping_message;
    ping_sent_at_ = now;
    awaits_reply_ = true;
  }
  return std::exchange(output_, {});
}

// A failed write ends the detection too, with a `read_status` of 0. After a timeout, Linux and
// macOS report the error to only one call, and later reads see the end of the stream.
void ExitDetector::finish(int read_status, Instant now) {
  read_status_ = read_status;
  const bool has_lease =
      read_status != os::get_protocol_error() && lease_expires_at_ && now < *lease_expires_at_;
  const bool is_proven = os::is_end_of_stream(read_status) || has_lease;
  state_ = received_hello_ && is_proven ? State::exited : State::failed;
}

}  // namespace unisono::tcp
