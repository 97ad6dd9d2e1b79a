// The deadline of a wait during bootstrap. It checks for interrupts, and logs what is awaited once
// the wait is long enough to resemble a hang.
#pragma once

#include <functional>
#include <string>

#include "base/time.hpp"
#include "os/system.hpp"
#include "unisono/options.hpp"

namespace unisono {

inline constexpr std::string_view bootstrap_error_prefix = "cannot initialize the group: ";

class BootstrapDeadline {
 public:
  /// `subject` identifies the waiter in messages, such as "rank 3".
  BootstrapDeadline(std::string subject, const Options& options);

  [[nodiscard]] const Options& get_options() const { return options_; }
  /// Restarts the wait with the smaller of the configured timeout and `max_timeout`.
  void restart(Millis max_timeout);
  /// Logs the first warning sooner, for a wait whose likely cause is in `hint`.
  void shorten_warning_delay() { next_warning_at_ = start_ + Millis(10'000); }
  /// The time until check() next logs a warning or throws a timeout.
  [[nodiscard]] Millis get_time_to_next_check() const {
    return time_until(std::min(deadline_, next_warning_at_));
  }
  /// Throws on an interrupt or after the deadline.
  void check(const std::function<std::string()>& describe_awaited);

  /// Advice for the user, appended to warnings and errors.
  std::string hint;
  /// The noun for a participant in messages: "rank" or "node". The plural adds an "s".
  std::string participant_noun = "rank";
  /// Set by BootstrapAllGather while this participant is part of a bootstrap in progress. Losing
  /// the store then means that its job has failed, so it must not reconnect to that address.
  bool is_participating = false;

 private:
  std::string subject_;
  Options options_;
  Instant start_;
  Millis timeout_{};
  Instant deadline_;
  Instant next_warning_at_;
};

}  // namespace unisono
