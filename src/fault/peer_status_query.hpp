// Queries which call each peer is in. A rank replies within one tick even while it computes, so one
// that does not reply is stopped or unreachable.
#pragma once

#include <map>
#include <optional>

#include "protocol/group_context.hpp"

namespace unisono {

class PeerStatusQuery {
 public:
  explicit PeerStatusQuery(GroupContext& group) : group_(group) {}

  /// Discards all replies, including those in flight.
  void reset();
  /// Does nothing if the peer was queried recently or its reply is pending.
  void send_query(Flow& flow, Instant now);
  void handle_reply(const Flow& flow, const FrameHeader& header, std::string_view text);

  /// Whether any rank has replied that it has not begun collective `sequence`.
  [[nodiscard]] bool is_any_rank_before(std::uint64_t sequence) const;
  /// Whether any rank was queried too recently to have replied.
  [[nodiscard]] bool has_pending_replies(Instant now) const;
  /// The queried ranks that have not begun collective `sequence`, or are unresponsive.
  [[nodiscard]] std::vector<int> get_late_ranks(std::uint64_t sequence, Instant now) const;
  /// The status of `rank`, phrased to follow its name. Unset if it is unresponsive.
  [[nodiscard]] std::optional<std::string> find_status_text(int rank, Instant now) const;

 private:
  struct Entry {
    Instant queried_at;
    bool is_reply_pending = false;
    std::uint64_t last_sequence = 0;
    std::string status_text;  // Empty until the first reply.

    [[nodiscard]] bool is_unresponsive(Instant now) const;
  };

  GroupContext& group_;
  std::uint32_t query_id_ = 0;
  std::map<int, Entry> entries_;
};

}  // namespace unisono
