#include "fault/watchdog.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace unisono {
namespace {

// Ranks that make mismatched calls may select algorithms that never exchange a frame.
constexpr Millis probe_delay{200};
// How long before a deadline the status of the other ranks is queried.
constexpr Millis query_lead_time{1000};
// A rank with no link to the late rank delays its timeout, so that a neighbor can name that rank.
constexpr Millis neighbor_grace_period{1000};
constexpr std::size_t max_described_ranks = 8;

// Returns how much of the timeout of `message` has elapsed, or nullopt if it has not started.
std::optional<Millis> advance_timeout(Message& message, bool is_closing, Instant now) {
  const Millis age = message.get_elapsed(now);  // Status reports need it in either case.
  if (!message.timeout_starts_at_wait) return age;
  if (!message.timeout_started_at) {
    if (!is_closing && !message.is_awaited.load(std::memory_order_relaxed)) return std::nullopt;
    message.timeout_started_at = now;
  }
  return std::chrono::floor<Millis>(now - *message.timeout_started_at);
}

}  // namespace

void Watchdog::check_collective(Operation& operation, Step& step, Instant now) {
  const Millis elapsed = operation.get_elapsed(now);
  awaited_ranks_.clear();
  std::vector<Flow*> silent_flows;
  for (Flow* flow : step.find_awaited_flows_or_revoke()) {
    awaited_ranks_.push_back(flow->rank);
    if (flow->last_received_sequence != sequence_) silent_flows.push_back(flow);
  }
  if (!is_one_directional(operation.signature.kind)) check_lost_peers(silent_flows, now);
  if (elapsed >= std::min(probe_delay, operation.timeout)) {
    for (Flow* flow : silent_flows) {
      if (std::exchange(flow->last_probed_sequence, sequence_) == sequence_) continue;
      FrameHeader header{.sequence = static_cast<std::uint32_t>(sequence_)};
      operation.signature.write_to(header);
      flow->post(FrameKind::probe, header);
    }
  }
  const Millis remaining = operation.timeout - elapsed;
  if (elapsed >= operation.timeout / 2 && poll_deadline(remaining, now))
    revoke_for_timeout(operation, remaining, now);
}

// A lost rank may have completed its part of the collective. It cannot have, if another rank
// reports after the loss that it has not begun the collective.
void Watchdog::check_lost_peers(const std::vector<Flow*>& silent_flows, Instant now) {
  if (silent_flows.empty()) return;
  const auto flows = group_.get_linked_flows();
  auto lost = std::ranges::find_if(flows, [](Flow* flow) { return flow->is_exhausted(); });
  if (lost == flows.end()) return;
  if (std::exchange(peer_lost_sequence_, sequence_) != sequence_) status_query_.reset();
  for (Flow* flow : silent_flows) status_query_.send_query(*flow, now);
  if (status_query_.is_any_rank_before(sequence_)) group_.revoke_for_loss(**lost);
}

// Queries the peers when little time remains. Returns whether to report the timeout now.
bool Watchdog::poll_deadline(Millis remaining, Instant now) {
  if (remaining > query_lead_time) return false;
  // Long after the deadline stale replies are kept, or a rarely polled rank would query forever.
  const bool is_stale = now - std::exchange(last_query_at_, now) > query_lead_time;
  if (is_stale && remaining > -query_lead_time) status_query_.reset();
  for (Flow* flow : group_.get_linked_flows()) status_query_.send_query(*flow, now);
  return remaining <= Millis(0) && !status_query_.has_pending_replies(now);
}

void Watchdog::revoke_for_timeout(const Operation& operation, Millis remaining, Instant now) {
  std::vector<int> late_ranks = status_query_.get_late_ranks(sequence_, now);
  if (late_ranks.empty()) {
    const bool has_queried_all = std::ssize(group_.get_linked_flows()) + 1 == group_.size();
    if (!has_queried_all && -remaining < neighbor_grace_period) return;
    late_ranks = awaited_ranks_;
  }
  std::string subject = late_ranks.empty() ? "the data transfer" : format_ranks(late_ranks);
  if (late_ranks.size() == 1) subject = group_.describe_rank(late_ranks[0]);
  group_.revoke(
      {ErrorKind::timeout, late_ranks.empty() ? -1 : late_ranks[0],
       format_text(
           "{} timed out after {} s in {}, waiting for {}; raise the timeout if it is only slow{}",
           group_.describe_rank(group_.rank()), to_seconds(operation.timeout),
           operation.signature.describe(sequence_), subject,
           describe_late_ranks(late_ranks, now))});
}

std::string Watchdog::describe_late_ranks(const std::vector<int>& ranks, Instant now) {
  std::string lines;
  for (const int rank : slice(std::span(ranks), 0, max_described_ranks)) {
    lines += "\n  " + group_.describe_rank(rank) + " ";
    if (const auto status_text = status_query_.find_status_text(rank, now)) {
      lines += *status_text;
      continue;
    }
    lines += "does not answer, so it is stopped, in a debugger or unreachable";
    const std::uint64_t last_sequence = group_.get_flow(rank).last_received_sequence;
    if (const Signature* call = find_signature(last_sequence))
      lines += "; its last frame belongs to " + call->describe(last_sequence);
  }
  return lines;
}

void Watchdog::check_unread_chunks() {
  if (rooted_calls_.empty()) return;
  for (Flow* flow : group_.get_linked_flows()) {
    if (const FrameHeader* header = flow->peek()) check_probe({flow->rank, *header});
  }
}

bool Watchdog::is_behind() {
  const auto is_later = [&](const FrameHeader* header) {
    return header != nullptr &&
           static_cast<std::int32_t>(header->sequence - static_cast<std::uint32_t>(sequence_)) > 0;
  };
  const auto has_later_chunk = [&](Flow* flow) { return is_later(flow->peek()); };
  return std::ranges::any_of(group_.get_linked_flows(), has_later_chunk) || !early_probes_.empty();
}

void Watchdog::check_fence(Operation& fence, Instant now) {
  if (fence.get_elapsed(now) < fence.timeout) return;
  group_.revoke(
      {ErrorKind::timeout, group_.rank(),
       format_text(
           "{} timed out after {} s, waiting for the callbacks of collective #{} to return; a "
           "callback must not wait for a collective that was started later elsewhere",
           group_.describe_rank(group_.rank()), to_seconds(fence.timeout), sequence_)});
}

void Watchdog::check_messages(const std::vector<Message*>& messages, bool is_closing, Instant now) {
  const Message* earliest = nullptr;
  Millis remaining = Millis::max();
  for (Message* message : messages) {
    const auto elapsed = advance_timeout(*message, is_closing, now);
    if (!elapsed || *elapsed < message->timeout / 2 || message->timeout - *elapsed >= remaining)
      continue;
    earliest = message;
    remaining = message->timeout - *elapsed;
  }
  if (earliest == nullptr || !poll_deadline(remaining, now)) return;
  const bool is_remote = earliest->rank >= 0 && earliest->rank != group_.rank();
  const bool has_size = earliest->signature.kind != CallKind::probe && !earliest->allocate;
  const auto payload = has_size ? format_text("{} bytes", earliest->get_size()) : "a message";
  group_.revoke({ErrorKind::timeout, earliest->rank,
                 format_text("{} timed out after {} s, waiting for {} to {} {} with {}{}",
                             group_.describe_rank(group_.rank()), to_seconds(earliest->timeout),
                             earliest->rank < 0 ? "any rank" : group_.describe_rank(earliest->rank),
                             earliest->signature.kind == CallKind::send ? "receive" : "send",
                             payload, describe_tag(earliest->tag),
                             is_remote ? describe_late_ranks({earliest->rank}, now) : "")});
}

void Watchdog::handle_frame(const Flow& flow, const FrameHeader& header, const std::byte* payload) {
  if (get_frame_kind(header) == FrameKind::probe) return check_probe({flow.rank, header});
  status_query_.handle_reply(flow, header, to_string_view({payload, header.size}));
}

const Signature* Watchdog::find_signature(std::uint64_t sequence) const {
  if (sequence == 0 || sequence > sequence_ || sequence_ - sequence >= signatures_.size())
    return nullptr;
  return &signatures_[sequence % signatures_.size()];
}

void Watchdog::check_early_probes() {
  for (const Probe& probe : std::exchange(early_probes_, {})) check_probe(probe);
}

void Watchdog::check_probe(const Probe& probe) {
  const auto age =
      static_cast<std::int32_t>(static_cast<std::uint32_t>(sequence_) - probe.header.sequence);
  if (age < 0) return early_probes_.push_back(probe);
  const std::uint64_t sequence = sequence_ - static_cast<std::uint64_t>(age);
  const Signature* local = find_signature(sequence);
  if (local != nullptr && *local != Signature::read_from(probe.header))
    group_.revoke_for_mismatch(*local, sequence, probe.rank, probe.header);
}

}  // namespace unisono
