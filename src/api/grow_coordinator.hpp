// Status messages between rank 0 and the other old ranks during grow().
//
// Rank 0 sends each rank a plan and a result, and each rank sends rank 0 a result. The receives are
// posted in advance, so the engine detects an exit while the caller is busy with the store.
// Failures are messages: after an abort, the launcher would report a healthy rank as failed.
#pragma once

#include <array>
#include <ranges>

#include "base/time.hpp"
#include "unisono/group.hpp"

namespace unisono {

inline std::vector<int> list_ranks(int size) {
  return std::views::iota(0, size) | std::ranges::to<std::vector>();
}

class GrowCoordinator {
 public:
  struct Plan {
    std::uint64_t attempt_id;
    int admitted_count;
  };

  /// `timeout` limits each phase on rank 0: admission, and initialization.
  GrowCoordinator(const Group& parent, Millis timeout);

  void send_plan(const Plan& plan);
  Plan wait_for_plan();
  /// Throws if a rank has failed or exited. Never blocks.
  void check_peers() const;
  /// Returns if all ranks have initialized the new group. `check` is called while waiting.
  void exchange_results(const std::function<void()>& check);
  /// Sends `error` in all messages that this rank has not sent yet.
  void send_error(const Error& error);
  /// Call this before throwing: a Group that an exception destroys is aborted.
  void close() { group_.close(); }

  /// Longer than both phases, so that rank 0 is the first to time out.
  [[nodiscard]] Millis get_total_timeout() const { return total_timeout_; }

 private:
  enum Tag : std::uint8_t { plan_tag, result_tag };

  struct Receive {
    std::array<char, 1024> buffer{};
    Work work;
  };

  /// Throws if the message is an error. Otherwise returns its payload.
  static std::string_view read_payload(const Receive& receive);
  void wait_for_receive(const Receive& receive, Millis timeout) const;
  void send_status(std::string message);

  Millis total_timeout_;
  int next_tag_;
  std::vector<Receive> receives_;  // Rank 0 has one for each other rank. They have one per tag.
  Group group_;
};

}  // namespace unisono
