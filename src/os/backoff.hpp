// Waiting in stages: spin, then yield, then sleep.
#pragma once

#include <algorithm>
#include <functional>
#include <utility>

#include "base/time.hpp"
#include "os/cpu.hpp"

namespace unisono {

/// Yields, unless that has recently handed a whole time slice to a busy neighbour. A sleeping
/// thread is woken ahead of such a neighbour, but a yielding one stays behind it.
class YieldMonitor {
 public:
  bool try_yield(Instant now) {
    if (now < disabled_until_) return false;
    os::yield_thread();
    const Instant end = Clock::now();
    const bool has_busy_neighbour = now < disabled_until_ + max_disabled_duration;
    if (end - now < min_time_slice) {
      if (on_yield && !has_busy_neighbour) on_yield(end, end - now >= min_switch_duration);
      return true;
    }
    // Each trial costs a time slice, so they become rarer while the neighbour remains.
    disabled_duration_ = has_busy_neighbour
                             ? std::min(4 * disabled_duration_, max_disabled_duration)
                             : min_disabled_duration;
    disabled_until_ = end + disabled_duration_;
    return true;
  }

  /// Called after a yield, unless there is a busy neighbour. `has_switched` is whether another
  /// thread seems to have run meanwhile.
  std::function<void(Instant now, bool has_switched)> on_yield;

 private:
  static constexpr std::chrono::microseconds min_switch_duration{5};
  static constexpr std::chrono::microseconds min_time_slice{500};
  static constexpr Millis min_disabled_duration{4};
  static constexpr Millis max_disabled_duration{256};

  Instant disabled_until_;
  Millis disabled_duration_ = min_disabled_duration;
};

class Backoff {
 public:
  struct Limits {
    std::chrono::microseconds spin_duration;
    std::chrono::microseconds yield_duration;
  };

  explicit Backoff(Limits limits, YieldMonitor* monitor = nullptr)
      : limits_(limits), monitor_(monitor) {}

  void reset() {
    iteration_count_ = 0;
    started_at_ = {};
  }

  /// Spins or yields once. Returns false once the caller should sleep, until reset().
  bool pause() {
    // Reading the clock costs as much as an iteration, and most waits end within 16 iterations.
    if (limits_.spin_duration.count() != 0 && ++iteration_count_ % 16 != 0 && is_spinning_) {
      os::pause_cpu();
      return true;
    }
    const Instant now = Clock::now();
    if (started_at_ == Instant{}) started_at_ = now;
    if (idle_since_ == Instant{}) idle_since_ = now;
    last_pause_at_ = now;
    is_spinning_ = now - started_at_ < limits_.spin_duration;
    if (is_spinning_) return true;
    if (now - started_at_ >= limits_.yield_duration) return false;
    if (monitor_ != nullptr) return monitor_->try_yield(now);
    os::yield_thread();
    return true;
  }

  /// The time since the first pause() that read the clock after the previous call. It reads the
  /// clock itself only after a yield or a sleep.
  Clock::duration take_idle_duration() {
    if (idle_since_ == Instant{}) return {};
    return (is_spinning_ ? last_pause_at_ : Clock::now()) - std::exchange(idle_since_, {});
  }

 private:
  Limits limits_;
  YieldMonitor* monitor_;
  Instant started_at_;
  Instant idle_since_;
  Instant last_pause_at_;
  unsigned iteration_count_ = 0;
  bool is_spinning_ = true;
};

}  // namespace unisono
