#include "store/bootstrap_deadline.hpp"

#include "base/text.hpp"

namespace unisono {

BootstrapDeadline::BootstrapDeadline(std::string subject, const Options& options)
    : subject_(std::move(subject)), options_(options) {
  check_timeout(options.timeout);
  restart(options.timeout);
}

void BootstrapDeadline::restart(Millis max_timeout) {
  constexpr Millis first_warning_delay{20'000};
  start_ = Clock::now();
  timeout_ = std::min(options_.timeout, max_timeout);
  deadline_ = deadline_after(timeout_, start_);
  next_warning_at_ = start_ + first_warning_delay;
}

void BootstrapDeadline::check(const std::function<std::string()>& describe_awaited) {
  if (options_.check_interrupt) options_.check_interrupt();
  const Instant now = Clock::now();
  if (now < deadline_ && now < next_warning_at_) return;
  const std::string awaited = describe_awaited() + (hint.empty() ? "" : ". " + hint);
  if (now >= deadline_) {
    throw_error(ErrorKind::timeout, "{}{} ({}) timed out after {} s, waiting for {}",
                bootstrap_error_prefix, subject_, os::describe_process(), to_seconds(timeout_),
                awaited);
  }
  const auto elapsed = std::chrono::floor<std::chrono::seconds>(now - start_);
  log_message(format_text("{} ({}) has waited {} s for {}", subject_, os::describe_process(),
                          elapsed.count(), awaited));
  next_warning_at_ = now + 3 * elapsed;
}

}  // namespace unisono
