// Closes a group: sends each linked peer a leave frame with this rank's call history, and compares
// that history with those that the peers sent.
#pragma once

#include "fault/agreement.hpp"
#include "fault/watchdog.hpp"

namespace unisono {

inline const Failure& get_closed_failure() {
  static const Failure failure{ErrorKind::aborted, -1, "the group has been closed"};
  return failure;
}

class CloseProtocol {
 public:
  CloseProtocol(GroupContext& group, Watchdog& watchdog, const Agreement& agreement)
      : group_(group), watchdog_(watchdog), agreement_(agreement) {}

  void add_request(Operation& request) { requests_.push(request); }
  [[nodiscard]] bool has_requests() const { return !requests_.empty(); }
  [[nodiscard]] bool has_left() const { return has_left_; }

  /// Requires that no other operation is pending. Returns whether it made progress.
  bool poll() {
    if (!has_left_) {
      begin_leaving();
      return true;
    }
    if (!is_closed_) {
      const auto flows = group_.get_linked_flows();
      const auto is_notified = [&](Flow* flow) { return poll_leave(*flow); };
      if (!has_timed_out_ && !std::ranges::all_of(flows, is_notified)) return false;
      finish_leaving(flows);
    }
    if (mismatch_) group_.set_error(requests_.front(), *std::exchange(mismatch_, {}));
    while (!requests_.empty()) group_.get_resources().completed.push(requests_.pop());
    return true;
  }

  void process_timers(Instant now) {
    if (has_left_ && !left_at_) left_at_ = now;
    has_timed_out_ = left_at_ && now - *left_at_ > leave_timeout;
  }

  /// Requires has_left(). Sends only the leave frame, since the peer would queue a later frame for
  /// a future group.
  void handle_frame(Flow& flow, const FrameHeader& header) {
    flow.has_confirmed_leave |=
        get_frame_kind(header) == FrameKind::status_reply && header.sequence == leave_query;
    send_leave(flow);
  }

 private:
  static constexpr Millis leave_timeout{1000};  // For a peer that does not read its link.

  // If every rank returned normally from mismatched calls, only close() can report the mismatch.
  void begin_leaving() {
    if (group_.get_failure() == nullptr) watchdog_.check_unread_chunks();
    const Failure* failure = group_.get_failure();
    if (failure == nullptr) {
      final_history_ = watchdog_.get_history();
    } else if (failure->kind == ErrorKind::mismatch && !group_.is_failure_reported) {
      mismatch_ = *failure;
    }
    has_left_ = true;
    group_.fail_locally(get_closed_failure());
    for (Flow* flow : group_.get_linked_flows()) send_leave(*flow);
  }

  void send_leave(Flow& flow) {
    if (std::exchange(flow.was_sent_leave, true)) return;
    flow.clear_unexpected();
    if (const auto decision = agreement_.get_decision_frame())
      flow.post(FrameKind::ballot, decision->header, decision->payload.data());
    const std::string history = CallHistory::encode(final_history_);
    flow.post(FrameKind::leave, {.size = static_cast<std::uint32_t>(history.size())},
              to_bytes(history).data());
    // On a network two leave frames can cross, and then neither rank would compare the histories.
    flow.has_confirmed_leave = !final_history_ || final_history_->empty() ||
                               flow.link.get_capabilities().is_synchronous ||
                               flow.is_disconnected();
    if (!flow.has_confirmed_leave) flow.post(FrameKind::status_query, {.sequence = leave_query});
  }

  // Returns whether the peer has the leave frame, or does not need it.
  bool poll_leave(Flow& flow) {
    send_leave(flow);
    if (!flow.link.was_connected() || flow.link.excluded_at) return true;
    if (group_.get_router().has_posted(flow.peer) || !flow.link.flush()) return false;
    if (!flow.has_confirmed_leave) flow.dispatch_frames();
    return flow.has_confirmed_leave || flow.is_disconnected();
  }

  void finish_leaving(const std::vector<Flow*>& flows) {
    // Pairs with the same fence on a local peer: at least one reads the other's leave frame.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    ClosedContexts::Entry entry{.decision_frame = agreement_.get_decision_frame(),
                                .has_unlinked_members = std::ssize(flows) + 1 != group_.size()};
    for (Flow* flow : flows) {
      send_leave(*flow);
      flow->dispatch_frames();
      if (!flow->is_exhausted()) entry.open_peers.push_back(flow->peer);
      if (mismatch_ || !final_history_ || !flow->final_history) continue;
      mismatch_ =
          group_.find_mismatch(group_.rank(), *final_history_, flow->rank, *flow->final_history);
    }
    group_.get_router().close(group_.get_membership().id, std::move(entry));
    is_closed_ = true;
  }

  GroupContext& group_;
  Watchdog& watchdog_;
  const Agreement& agreement_;
  OperationQueue requests_;
  bool has_left_ = false;
  std::optional<Instant> left_at_;
  bool has_timed_out_ = false;
  bool is_closed_ = false;
  std::optional<CallHistory> final_history_;  // Unset if the group failed before it left.
  std::optional<Failure> mismatch_;
};

}  // namespace unisono
