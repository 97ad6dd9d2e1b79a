// The runtime state of one group. Runs its collectives in order, and its messages concurrently.
#pragma once

#include "diagnostics/flight_recorder.hpp"
#include "p2p/tag_matcher.hpp"
#include "runtime/close_protocol.hpp"

namespace unisono {

class Communicator final : public Router::FrameHandler {
 public:
  Communicator(SharedResources& resources, FlightRecorder& recorder, Membership membership)
      : recorder_(recorder), group_(resources, std::move(membership)) {}

  [[nodiscard]] GroupContext& get_context() { return group_; }

  /// A close operation completes after all pending operations, once the peers are notified.
  void start(Operation& operation);
  /// start() for a collective while the rank has no pending operation. Returns true if it has
  /// already completed, in which case it does not enter the completion queue.
  bool try_run_inline(Collective& operation, bool may_spin);
  /// Returns whether it made progress.
  bool poll();
  [[nodiscard]] bool is_open() const { return !is_closing_ && group_.get_failure() == nullptr; }
  [[nodiscard]] bool is_idle() const { return !has_pending_operations() && !close_.has_requests(); }
  [[nodiscard]] bool has_collectives() const { return !collectives_.empty(); }
  /// Whether it must be polled even if no thread waits. A small receive does not require that: its
  /// message stays in the link and does not block the sender. Nor does a fence, until it is lifted.
  [[nodiscard]] bool is_urgent() const {
    return (!collectives_.empty() && !is_fenced()) || close_.has_requests() ||
           tag_matcher_.is_urgent();
  }
  /// Enforces timeouts, and runs the Watchdog on operations that are slow to complete.
  void process_timers(Instant now);
  [[nodiscard]] std::uint64_t get_last_sequence() const { return watchdog_.get_last_sequence(); }
  /// Appends the running collective or vote, and the first few pending messages.
  void append_pending_operations(std::vector<PendingOperation>& pending);

  /// Revokes the group and fails its pending votes. In the error message, `reason` follows this
  /// rank's name: "aborted the group".
  void abort(std::string_view reason);
  void abort(const Failure& failure);
  [[nodiscard]] bool is_behind() {
    return group_.get_failure() == nullptr && watchdog_.is_behind();
  }

  /// Completes a fence of this group.
  void lift(Operation& fence);

  /// Owned by the PollSet.
  struct Schedule {
    enum class State : std::uint8_t { idle, active, dormant };

    State state = State::idle;
    std::uint64_t last_progress_round = 0;
    std::size_t dormant_index = 0;
    bool was_urgent = false;  // When it became dormant.
  } schedule;

 private:
  [[nodiscard]] ReceiveState get_receive_state() const override;
  std::byte* get_destination(int peer, const FrameHeader& header) override;
  void handle_frame(int peer, const FrameHeader& header, const std::byte* payload) override;
  void handle_reclaimed_payload(int peer) override;

  [[nodiscard]] bool has_pending_operations() const {
    return !collectives_.empty() || !tag_matcher_.get_pending_messages().empty();
  }
  [[nodiscard]] bool is_fenced() const {
    return collectives_.front().type == Operation::Type::fence && !collectives_.front().is_lifted;
  }
  void wake();
  bool poll_collectives();
  void begin_collective(Collective& operation);
  bool try_finish_collective();
  bool poll_vote(Vote& vote);
  void deliver_frame(Flow& flow, const FrameHeader& header, const std::byte* payload);
  bool fail_operations();

  FlightRecorder& recorder_;
  GroupContext group_;
  Step step_{group_};
  TagMatcher tag_matcher_{group_};
  Watchdog watchdog_{group_};
  Agreement agreement_{group_};
  CloseProtocol close_{group_, watchdog_, agreement_};

  OperationQueue collectives_;  // Includes fences and votes.
  Task task_;                   // Declared after step_, which stores its coroutine frames.
  bool is_running_ = false;
  bool is_voting_ = false;
  bool is_closing_ = false;
};

}  // namespace unisono
