// Selects which communicators with pending operations to poll, so that a round takes constant time
// regardless of their number.
//
// Those that made progress most recently are active, and are polled in every round. The rest are
// dormant until a frame or a new call activates them. Free link capacity and the loss of a peer
// produce no frame, so each round also polls a few dormant ones, and process_timers() polls all.
#pragma once

#include <algorithm>

#include "runtime/communicator.hpp"

namespace unisono {

class PollSet {
 public:
  explicit PollSet(SharedResources& resources) : resources_(resources) {}

  void activate(Communicator& communicator) {
    communicator.schedule.last_progress_round = round_;
    if (communicator.schedule.state == State::active) return;
    if (communicator.schedule.state == State::dormant) remove_dormant(communicator);
    communicator.schedule.state = State::active;
    active_.push_back(&communicator);
  }

  /// Returns whether it made progress.
  bool poll() {
    ++round_;
    bool progressed =
        (!dormant_.empty() || !resources_.woken_communicators.empty()) && wake_dormant();
    for (Communicator* communicator : active_) {
      if (!communicator->poll()) continue;
      communicator->schedule.last_progress_round = round_;
      progressed = true;
    }
    std::erase_if(active_, [](Communicator* communicator) {
      if (communicator->is_idle()) communicator->schedule.state = State::idle;
      return communicator->schedule.state == State::idle;
    });
    if (active_.size() > 2 * min_active_count) demote_active();
    return progressed;
  }

  void process_timers(Instant now);

  [[nodiscard]] bool is_busy() const { return !active_.empty() || !dormant_.empty(); }
  [[nodiscard]] bool is_urgent() const {
    return urgent_dormant_count_ != 0 || std::ranges::any_of(active_, &Communicator::is_urgent);
  }
  /// Covers only the active communicators.
  [[nodiscard]] bool has_collectives() const {
    return std::ranges::any_of(active_, &Communicator::has_collectives);
  }
  /// Covers the active communicators and, if those are few, some dormant ones.
  [[nodiscard]] std::vector<PendingOperation> list_pending_operations() const;

 private:
  using State = Communicator::Schedule::State;

  static constexpr std::size_t min_active_count = 16;
  static constexpr int dormant_polls_per_round = 4;

  bool wake_dormant();
  bool poll_dormant(Communicator& communicator);
  void demote_active();
  void remove_dormant(Communicator& communicator);

  SharedResources& resources_;
  std::vector<Communicator*> active_;
  std::vector<Communicator*> dormant_;
  std::size_t next_dormant_index_ = 0;
  std::size_t urgent_dormant_count_ = 0;
  std::uint64_t round_ = 0;
};

}  // namespace unisono
