#pragma once

#include <algorithm>
#include <chrono>

namespace unisono {

using Clock = std::chrono::steady_clock;
using Instant = Clock::time_point;
using Millis = std::chrono::milliseconds;

/// The maximum interval at which a wait checks deadlines, interrupts and sockets.
inline constexpr Millis tick_interval{25};
/// A running rank replies to its peers well within this time, even on a loaded host.
inline constexpr Millis response_timeout = 10 * tick_interval;

/// `start + timeout`, saturating: callers pass Millis::max() for an infinite timeout.
inline Instant deadline_after(Millis timeout, Instant start = Clock::now()) {
  constexpr Millis max_timeout = std::chrono::hours(24 * 365 * 100);
  const Clock::duration offset = std::clamp(timeout, -max_timeout, max_timeout);
  return offset.count() > 0 && start > Instant::max() - offset ? Instant::max() : start + offset;
}

inline Millis time_until(Instant deadline) {
  return std::max(std::chrono::ceil<Millis>(deadline - Clock::now()), Millis(0));
}

inline double to_seconds(Millis duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace unisono
