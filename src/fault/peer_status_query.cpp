#include "fault/peer_status_query.hpp"

#include <algorithm>

namespace unisono {
namespace {

constexpr Millis query_interval{200};
// The maximum time by which a pending first reply delays a timeout.
constexpr Millis reply_grace_period{100};
constexpr Millis reply_timeout{500};

}  // namespace

void PeerStatusQuery::reset() {
  ++query_id_;
  entries_.clear();
}

void PeerStatusQuery::send_query(Flow& flow, Instant now) {
  if (flow.is_disconnected()) return;
  const auto [found, is_new] = entries_.try_emplace(flow.rank);
  Entry& entry = found->second;
  if (!is_new && (entry.is_reply_pending || now - entry.queried_at < query_interval)) return;
  entry.queried_at = now;
  entry.is_reply_pending = true;
  flow.post(FrameKind::status_query, {.sequence = query_id_});
}

void PeerStatusQuery::handle_reply(const Flow& flow, const FrameHeader& header,
                                   std::string_view text) {
  const auto found = entries_.find(flow.rank);
  if (header.sequence != query_id_ || found == entries_.end()) return;
  found->second = {found->second.queried_at, false, header.total_size, std::string(text)};
}

bool PeerStatusQuery::Entry::is_unresponsive(Instant now) const {
  return status_text.empty() || (is_reply_pending && now - queried_at > reply_timeout);
}

bool PeerStatusQuery::is_any_rank_before(std::uint64_t sequence) const {
  return std::ranges::any_of(entries_, [&](const auto& item) {
    return !item.second.status_text.empty() && item.second.last_sequence < sequence;
  });
}

bool PeerStatusQuery::has_pending_replies(Instant now) const {
  return std::ranges::any_of(entries_, [&](const auto& item) {
    return item.second.status_text.empty() && now - item.second.queried_at < reply_grace_period;
  });
}

std::vector<int> PeerStatusQuery::get_late_ranks(std::uint64_t sequence, Instant now) const {
  std::vector<int> ranks;
  for (const auto& [rank, entry] : entries_) {
    if (group_.get_flow(rank).is_disconnected()) continue;
    if (entry.is_unresponsive(now) || entry.last_sequence < sequence) ranks.push_back(rank);
  }
  return ranks;
}

std::optional<std::string> PeerStatusQuery::find_status_text(int rank, Instant now) const {
  const auto found = entries_.find(rank);
  if (found == entries_.end() || found->second.is_unresponsive(now)) return std::nullopt;
  return found->second.status_text;
}

}  // namespace unisono
