// Moves a rank off a core that it shares with another rank.
//
// Linux may wake a rank on the core of the rank that woke it. The two then alternate too quickly
// for the load balancer to move either, and a small call takes a hundred times as long.
#pragma once

#include <vector>

#include "os/cpu_topology.hpp"
#include "transport/shm/segment.hpp"

namespace unisono::shm {

class CoreSeparator {
 public:
  explicit CoreSeparator(Control& local) : local_(local) {}

  void add_peer(const Control& peer) { peers_.push_back(&peer); }

  /// See YieldMonitor::on_yield.
  void handle_yield(Instant now, bool has_switched) {
    const int processor = os::get_current_processor();
    if (processor < 0) return;
    if (has_switched && now >= next_move_at_) {
      const std::vector<int> occupied = list_peer_processors(now);
      if (std::ranges::contains(occupied, processor)) return leave_processors(occupied, now);
    }
    local_.yield_processor.store(processor, std::memory_order_relaxed);
    local_.yield_time.store(now.time_since_epoch().count(), std::memory_order_relaxed);
  }

 private:
  static constexpr Millis max_record_age{1};
  static constexpr Millis min_move_interval{1};
  static constexpr Millis max_move_interval{64};

  [[nodiscard]] std::vector<int> list_peer_processors(Instant now) const {
    std::vector<int> processors;
    for (const Control* peer : peers_) {
      const Instant yielded_at(Clock::duration(peer->yield_time.load(std::memory_order_relaxed)));
      if (now - yielded_at < max_record_age)
        processors.push_back(peer->yield_processor.load(std::memory_order_relaxed));
    }
    return processors;
  }

  // Moves become rarer while they are repeated, as they are if no core is idle.
  void leave_processors(std::span<const int> processors, Instant now) {
    local_.yield_time.store(0, std::memory_order_relaxed);  // Or the peer would move too.
    const bool is_repeated = now < next_move_at_ + move_interval_;
    move_interval_ =
        is_repeated ? std::min(2 * move_interval_, max_move_interval) : min_move_interval;
    next_move_at_ = now + move_interval_;
    os::leave_processors(processors);
  }

  Control& local_;
  std::vector<const Control*> peers_;
  Instant next_move_at_;
  Millis move_interval_ = min_move_interval;
};

}  // namespace unisono::shm
