#include "fault/agreement.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace unisono {
namespace {

std::string encode_ranks(const std::set<int>& ranks) {
  wire::Writer writer;
  for (const int rank : ranks) writer.write_integer<std::int32_t>(rank);
  return writer.take_data();
}

std::set<int> decode_ranks(std::string_view data, int size) {
  std::set<int> ranks;
  for (wire::Reader reader(data); !reader.empty();) {
    const auto rank = reader.read_integer<std::int32_t>();
    check_rank_in_world(rank, size);
    ranks.insert(rank);
  }
  return ranks;
}

std::string encode_decision(const Decision& decision) {
  wire::Writer writer;
  writer.write_integer<std::uint8_t>(decision.ok ? 1 : 0)
      .write_integer<std::uint8_t>(decision.is_final ? 1 : 0);
  return writer.take_data() + encode_ranks(decision.missing);
}

Decision decode_decision(std::string_view data, int size) {
  wire::Reader reader(data);
  return {reader.read_integer<std::uint8_t>() != 0, reader.read_integer<std::uint8_t>() != 0,
          decode_ranks(reader.read_remainder(), size)};
}

}  // namespace

void Agreement::begin_vote(Vote& vote) {
  is_in_decision_ = false;
  if (failure_) return;
  if (last_decision_ && last_decision_->is_final) {
    vote.decision = *last_decision_;
    return;
  }
  vote_ = &vote;
  if (last_decision_) vote.decision.missing.insert_range(last_decision_->missing);
}

bool Agreement::poll() {
  bool progressed = suspect_lost_ranks();
  if (has_ended()) return true;
  if (!round_.unanswered_leaders.empty() && send_notices()) {
    for (const int rank : std::exchange(round_.unanswered_leaders, {}))
      send_message(rank, MessageType::accept);
    progressed = true;
  }
  int leader = std::max(round_.leader, 0);
  while (is_skipped(leader)) ++leader;
  if (leader != round_.leader) {
    follow_leader(leader);
    return true;
  }
  return (leader == group_.rank() && round_.awaited.empty() && advance_leader()) || progressed;
}

bool Agreement::suspect_lost_ranks() {
  bool has_found = false;
  for (const int rank : get_awaited_ranks()) {
    Flow& flow = group_.get_flow(rank);
    flow.dispatch_frames();
    const bool is_lost = flow.is_exhausted();
    if (has_ended()) return true;  // dispatch_frames() delivered the decision.
    if (!is_lost || round_.awaited.erase(rank) == 0) continue;
    round_.suspected.insert(rank);
    has_found = true;
  }
  return has_found;
}

void Agreement::follow_leader(int leader) {
  round_.leader = leader;
  round_.wait_start.reset();
  round_.awaited.clear();
  if (leader != group_.rank()) {
    round_.awaited.insert(leader);
    return send_message(leader, MessageType::promise,
                        wire::Writer()
                            .write_string(encode_decision(vote_->decision))
                            .write_integer<std::int32_t>(round_.accepted.ballot)
                            .write_string(encode_decision(round_.accepted.decision))
                            .write_string(CallHistory::encode(vote_->history))
                            .take_data());
  }
  round_.promises[leader] = {vote_->decision, round_.accepted, vote_->history};
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank == leader || is_skipped(rank)) continue;
    send_message(rank, MessageType::prepare);
    if (!round_.promises.contains(rank)) round_.awaited.insert(rank);
  }
}

// Requires that no rank is awaited. Returns false while the leader's notices are not yet durable.
bool Agreement::advance_leader() {
  if (!round_.has_proposed) {
    propose_decision();
    return true;
  }
  if (!check_majority(round_.acceptors)) return true;
  if (!std::ranges::includes(round_.proposed_absent, find_absent(round_.acceptors))) {
    request_acceptance(round_.acceptors);  // They must notify the ranks that did not accept.
    return true;
  }
  if (!send_notices()) return false;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != group_.rank()) round_.listeners.insert(rank);
  }
  commit_decision(Decision(round_.accepted.decision));
  return true;
}

void Agreement::propose_decision() {
  std::set<int> present;
  Proposal highest;
  Decision combined;
  for (const auto& [rank, promise] : round_.promises) {
    if (promise.accepted.ballot > highest.ballot) highest = promise.accepted;
    if (rank != group_.rank() && (is_skipped(rank) || group_.get_flow(rank).is_disconnected()))
      continue;
    present.insert(rank);
    combined.ok &= promise.vote.ok;
    combined.is_final |= promise.vote.is_final;
  }
  if (!check_majority(present)) return;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (!present.contains(rank)) combined.missing.insert(rank);
  }
  combined.ok &= check_histories(present);
  round_.accepted = {group_.rank(), highest.ballot >= 0 ? highest.decision : combined};
  round_.has_proposed = true;
  request_acceptance(std::move(present));
}

// Returns whether `ranks` made the same calls. Revokes the group otherwise.
bool Agreement::check_histories(const std::set<int>& ranks) {
  std::optional<int> first;
  for (const int rank : ranks) {
    const auto& history = round_.promises[rank].history;
    if (!history) continue;
    if (!first) first = rank;
    if (const auto mismatch =
            group_.find_mismatch(*first, *round_.promises[*first].history, rank, *history)) {
      group_.revoke(*mismatch);
      return false;
    }
  }
  return true;
}

void Agreement::request_acceptance(std::set<int> participants) {
  round_.proposed_absent = find_absent(participants);
  round_.absent.insert(round_.proposed_absent.begin(), round_.proposed_absent.end());
  send_notices();
  round_.wait_start.reset();
  round_.acceptors = {group_.rank()};
  round_.awaited = std::move(participants);
  round_.awaited.erase(group_.rank());
  const std::string payload =
      wire::Writer().write_string(encode_ranks(round_.proposed_absent)).take_data() +
      encode_decision(round_.accepted.decision);
  for (const int rank : round_.awaited) send_message(rank, MessageType::propose, payload);
}

// The non-participants that may still vote. Ranks that the last decision excluded were notified.
std::set<int> Agreement::find_absent(const std::set<int>& participants) const {
  std::set<int> absent;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (participants.contains(rank) || (last_decision_ && last_decision_->missing.contains(rank)))
      continue;
    if (!has_departed(rank)) absent.insert(rank);
  }
  return absent;
}

// Returns whether all of this vote's notices are durable.
bool Agreement::send_notices() {
  bool are_durable = true;
  for (const int rank : round_.absent) {
    if (rank == group_.rank()) continue;
    Flow& flow = group_.get_flow(rank);
    if (round_.notified.insert(rank).second) {
      flow.link.announce_notice();
      flow.post(FrameKind::notice, {.sequence = round_index_});
    }
    are_durable &= flow.link.are_notices_durable();
  }
  return are_durable;
}

bool Agreement::has_departed(int rank) const {
  const Flow& flow = group_.get_flow(rank);
  return flow.has_left || flow.link.has_exited();
}

// Requires has_departed(rank). A rank that closes the group sends its notices and decision first.
bool Agreement::may_have_decided(int rank) const {
  const auto notice = notice_rounds_.find(rank);
  if (notice != notice_rounds_.end() &&
      static_cast<std::int32_t>(notice->second - round_index_) >= 0)
    return true;
  const Flow& flow = group_.get_flow(rank);
  return !flow.has_left && group_.get_router().has_unread_notice(flow.peer);
}

// Returns whether `present` is a majority. Resigns otherwise.
bool Agreement::check_majority(const std::set<int>& present) {
  std::vector<int> others;  // Ranks that may run, or have run, a separate vote.
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (present.contains(rank) || vote_->decision.missing.contains(rank)) continue;
    if (!has_departed(rank) || may_have_decided(rank)) others.push_back(rank);
  }
  if (vote_->allow_minority || present.size() > others.size() ||
      (present.size() == others.size() && *present.begin() < others[0])) {
    return true;
  }
  const bool have_departed =
      std::ranges::all_of(others, [&](int rank) { return has_departed(rank); });
  resign({ErrorKind::peer_lost, others[0],
          format_text("{} is in a minority: {} {} without it. Allow a minority only if it is "
                      "harmless that both sides continue",
                      group_.describe_rank(group_.rank()), format_ranks(others),
                      have_departed ? "exited, and may first have continued"
                                    : "cannot be reached or did not vote, and may continue")});
  return false;
}

void Agreement::commit_decision(const Decision& decision) {
  last_decision_ = decision;
  ++round_index_;
  const OwnedFrame decision_frame = *get_decision_frame();
  for (const int rank : std::exchange(round_, {}).listeners) post_frame(rank, decision_frame);
  if (is_excluded()) {
    failure_ = {ErrorKind::aborted, group_.rank(),
                "the others have continued without " + group_.describe_rank(group_.rank())};
    group_.fail_locally(*failure_);
  } else if (!decision.missing.empty()) {
    for (Flow* flow : group_.get_linked_flows()) {
      if (decision.missing.contains(flow->rank) && !flow->link.is_disconnected()) flow->exclude();
    }
    const int first = *decision.missing.begin();
    if (group_.get_flow(first).is_disconnected()) group_.revoke_for_loss(group_.get_flow(first));
    group_.revoke(
        {ErrorKind::peer_lost, first, group_.describe_rank(first) + " was excluded by a vote"});
  } else if (decision.is_final) {
    group_.fail_locally({ErrorKind::aborted, -1, "the group has been shrunk; use the new one"});
  }
  if (vote_ != nullptr) {
    std::exchange(vote_, nullptr)->decision = decision;
    is_in_decision_ = !is_excluded();
  }
  for (const auto& [rank, early_frame] : std::exchange(early_frames_, {}))
    handle_frame(rank, early_frame.header, early_frame.payload.data());
}

void Agreement::resign(Failure reason) {
  failure_ = std::move(reason);
  vote_ = nullptr;
  round_.listeners.insert(round_.awaited.begin(), round_.awaited.end());
  for (const int rank : round_.listeners) send_message(rank, MessageType::resign);
}

// Ranks may be blocked in other calls until the group fails, so the timeout restarts at the
// failure. A leader that is known to be active may itself have to wait for two timeouts, but ranks
// that have already suspected it wait only one timeout for this rank.
void Agreement::process_timers(Instant now) {
  vote_->get_elapsed(now);
  const bool has_group_failed = group_.get_failure() != nullptr;
  if (std::exchange(round_.has_group_failed, has_group_failed) != has_group_failed ||
      !round_.wait_start)
    round_.wait_start = now;
  Instant deadline = deadline_after(
      vote_->timeout / (round_.highest_leader > round_.leader ? 2 : 1), *round_.wait_start);
  if (round_.highest_leader == round_.leader && round_.leader != group_.rank())
    deadline = deadline_after(vote_->timeout, deadline) + std::chrono::seconds(1);
  if (!round_.absent.empty()) deadline += max_notice_delay;
  if (now < deadline || round_.awaited.empty()) return;
  if (!has_group_failed) {
    return group_.revoke(
        {ErrorKind::timeout, *round_.awaited.begin(),
         format_text("{} timed out after {} s in a vote, waiting for {}",
                     group_.describe_rank(group_.rank()), to_seconds(vote_->timeout),
                     format_ranks(get_awaited_ranks()))});
  }
  round_.suspected.merge(round_.awaited);
  round_.awaited.clear();
}

void Agreement::handle_frame(int rank, const FrameHeader& header, const std::byte* payload) {
  const auto type = static_cast<MessageType>(header.type_bits);
  const auto distance = static_cast<std::int32_t>(header.sequence - round_index_);
  if (distance < 0 || failure_) {
    if ((header.flags & reply_request_flag) == 0) return;
    if (const auto decision = get_decision_frame(); decision && (distance < 0 || is_excluded()))
      return post_frame(rank, *decision);
    post_frame(rank, make_frame(MessageType::resign, header.sequence, {}));
  } else if (distance > 0 && type != MessageType::decide) {  // Only excluded ranks skip a round.
    early_frames_.emplace_back(rank, OwnedFrame(header, payload));
    send_message(rank, MessageType::prepare);  // It has the decision; the leader may have failed.
  } else {
    round_index_ = header.sequence;
    handle_message(rank, type, wire::Reader(to_string_view({payload, header.size})));
  }
}

void Agreement::handle_message(int rank, MessageType type, wire::Reader reader) {
  switch (type) {
    case MessageType::prepare:
      round_.listeners.insert(rank);
      round_.highest_leader = std::max(round_.highest_leader, rank);
      if (rank == round_.leader && rank == round_.highest_leader) round_.wait_start.reset();
      return;
    case MessageType::promise: {
      round_.listeners.insert(rank);
      round_.highest_leader = std::max(round_.highest_leader, group_.rank());
      Promise& promise = round_.promises[rank];
      promise.vote = decode_decision(reader.read_string(), group_.size());
      promise.accepted.ballot = reader.read_integer<std::int32_t>();
      promise.accepted.decision = decode_decision(reader.read_string(), group_.size());
      promise.history = CallHistory::decode(reader.read_string());
      if (round_.leader == group_.rank() && !round_.has_proposed) round_.awaited.erase(rank);
      return;
    }
    case MessageType::propose:
      if (rank < round_.leader) return send_message(rank, MessageType::resign);
      round_.absent.merge(decode_ranks(reader.read_string(), group_.size()));
      round_.accepted = {rank, decode_decision(reader.read_remainder(), group_.size())};
      round_.unanswered_leaders.insert(rank);
      if (rank == round_.leader) round_.wait_start.reset();
      return;
    case MessageType::accept:
      if (round_.awaited.erase(rank) != 0) round_.acceptors.insert(rank);
      return;
    case MessageType::decide:
      round_.listeners.erase(rank);
      return commit_decision(decode_decision(reader.read_remainder(), group_.size()));
    case MessageType::resign:
      round_.suspected.insert(rank);
      round_.awaited.erase(rank);
      return;
  }
}

std::optional<OwnedFrame> Agreement::get_decision_frame() const {
  if (!last_decision_) return std::nullopt;
  return make_frame(MessageType::decide, round_index_ - 1, encode_decision(*last_decision_));
}

OwnedFrame Agreement::make_frame(MessageType type, std::uint32_t round,
                                 std::string_view payload) const {
  return {{.context_id = group_.get_membership().id,
           .sequence = round,
           .size = static_cast<std::uint32_t>(payload.size()),
           .type_bits = static_cast<std::uint16_t>(type),
           .kind = static_cast<std::uint8_t>(FrameKind::ballot),
           .flags = type <= MessageType::propose ? reply_request_flag : std::uint8_t{0}},
          to_bytes(payload).data()};
}

void Agreement::send_message(int rank, MessageType type, std::string_view payload) {
  post_frame(rank, make_frame(type, round_index_, payload));
}

void Agreement::post_frame(int rank, const OwnedFrame& frame) {
  group_.get_flow(rank).post(FrameKind::ballot, frame.header, frame.payload.data());
}

}  // namespace unisono
