#pragma once

#include <thread>

#include "base/time.hpp"

namespace unisono {

/// Calls `is_done` until it returns true, at least once. Returns false if `deadline` passes first.
/// The sleep between calls starts at 100 us and doubles up to `interval`.
template <class Predicate>
bool poll_until(Instant deadline, Millis interval, Predicate is_done) {
  using Duration = Clock::duration;
  for (Duration delay = std::chrono::microseconds(100); !is_done();
       delay = std::min<Duration>(2 * delay, interval)) {
    const Instant now = Clock::now();
    if (now >= deadline) return false;
    std::this_thread::sleep_for(std::min(delay, deadline - now));
  }
  return true;
}

}  // namespace unisono
