// Diagnoses operations that do not complete: mismatched calls, a lost peer that the algorithm has
// not detected, or a timeout. A call that completes quickly runs only begin_call().
#pragma once

#include <array>

#include "collectives/step.hpp"
#include "fault/peer_status_query.hpp"

namespace unisono {

class Watchdog {
 public:
  explicit Watchdog(GroupContext& group) : group_(group), status_query_(group) {}

  /// Assigns the next sequence number to `operation`.
  void begin_call(Operation& operation) {
    operation.sequence = ++sequence_;
    awaited_ranks_.clear();
    signatures_[sequence_ % signatures_.size()] = operation.signature;
    if (is_one_directional(operation.signature.kind))
      rooted_calls_.add(operation.signature, sequence_);
    if (!early_probes_.empty()) check_early_probes();
  }
  [[nodiscard]] std::uint64_t get_last_sequence() const { return sequence_; }
  [[nodiscard]] const CallHistory& get_history() const { return rooted_calls_; }
  /// Revokes the group if a completed collective has left a mismatched chunk unread.
  void check_unread_chunks();
  /// Whether a frame has arrived for a collective that this rank has not begun.
  bool is_behind();

  void check_collective(Operation& operation, Step& step, Instant now);
  void check_fence(Operation& fence, Instant now);
  void check_messages(const std::vector<Message*>& messages, bool is_closing, Instant now);
  /// The ranks that the running collective was waiting for at the last check.
  [[nodiscard]] const std::vector<int>& get_awaited_ranks() const { return awaited_ranks_; }

  /// Handles probe and status_reply frames.
  void handle_frame(const Flow& flow, const FrameHeader& header, const std::byte* payload);

 private:
  struct Probe {
    int rank;
    FrameHeader header;
  };

  void check_probe(const Probe& probe);
  void check_early_probes();
  void check_lost_peers(const std::vector<Flow*>& silent_flows, Instant now);
  bool poll_deadline(Millis remaining, Instant now);
  void revoke_for_timeout(const Operation& operation, Millis remaining, Instant now);
  std::string describe_late_ranks(const std::vector<int>& ranks, Instant now);
  [[nodiscard]] const Signature* find_signature(std::uint64_t sequence) const;

  GroupContext& group_;
  PeerStatusQuery status_query_;
  std::uint64_t sequence_ = 0;
  std::array<Signature, 64> signatures_;  // By sequence number.
  std::vector<Probe> early_probes_;       // For calls that this rank has not begun.
  CallHistory rooted_calls_;
  std::vector<int> awaited_ranks_;
  std::uint64_t peer_lost_sequence_ = 0;  // The last collective that detected a lost peer.
  Instant last_query_at_;
};

}  // namespace unisono
