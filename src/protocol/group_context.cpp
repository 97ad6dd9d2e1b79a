#include "protocol/group_context.hpp"

#include "base/text.hpp"

namespace unisono {

GroupContext::GroupContext(SharedResources& resources, Membership membership)
    : resources_(resources),
      group_index_(resources.opened_group_count++),
      membership_(std::move(membership)),
      flows_(membership_.peers.size()) {
  for (int member = 0; member < size(); ++member) {
    if (member != rank()) rank_of_peer_.emplace_back(membership_.peers[member], member);
  }
  std::ranges::sort(rank_of_peer_);
}

Flow& GroupContext::open_flow(int rank) {
  flows_[rank] = std::make_unique<Flow>(get_router(), membership_.id, rank, membership_.peers[rank],
                                        membership_.credit_window_bytes);
  return *flows_[rank];
}

Flow* GroupContext::find_flow_of_peer(int peer) {
  const auto found = std::ranges::lower_bound(rank_of_peer_, std::pair(peer, 0));
  return found != rank_of_peer_.end() && found->first == peer ? &get_flow(found->second) : nullptr;
}

std::vector<Flow*> GroupContext::get_linked_flows() {
  std::vector<Flow*> flows;
  for (const int peer : get_router().get_transport().get_linked_peers()) {
    if (Flow* member = find_flow_of_peer(peer)) flows.push_back(member);
  }
  return flows;
}

std::string GroupContext::describe_rank(int rank) const {
  const int peer = membership_.peers[rank];
  return format_text("rank {} ({}{})", rank,
                     peer == rank ? "" : format_text("global rank {}, ", peer),
                     get_router().get_transport().describe_peer(peer));
}

void GroupContext::fail_locally(Failure failure) {
  if (has_failed_) return;
  failure_ = std::move(failure);
  has_failed_.store(true, std::memory_order_release);
}

void GroupContext::revoke(Failure failure) {
  if (has_failed_) return;
  fail_locally(std::move(failure));
  for (Flow* member : get_linked_flows()) send_failure(*member);
  if (failure_.kind != ErrorKind::peer_lost && failure_.kind != ErrorKind::aborted) return;
  if (failure_.rank >= 0 && failure_.rank != rank() && membership_.on_root_cause)
    membership_.on_root_cause(membership_.peers[failure_.rank]);
}

void GroupContext::send_failure(Flow& flow) const {
  const ConstBytes reason = slice(to_bytes(failure_.reason), 0, 4 * KiB);
  flow.post(FrameKind::revoke,
            {.size = static_cast<std::uint32_t>(reason.size()),
             .root_or_tag = failure_.rank,
             .type_bits = static_cast<std::uint16_t>(failure_.kind)},
            reason.data());
}

void GroupContext::revoke_for_loss(const Flow& flow) {
  revoke({ErrorKind::peer_lost, flow.rank,
          describe_rank(flow.rank) + " " +
              (flow.has_left ? "closed the group or exited" : flow.link.get_disconnect_reason())});
}

void GroupContext::revoke_for_mismatch(const Signature& local_call, std::uint64_t sequence,
                                       int rank, const FrameHeader& remote_header) {
  const auto lead =
      static_cast<std::int32_t>(remote_header.sequence - static_cast<std::uint32_t>(sequence));
  const Signature remote_call = Signature::read_from(remote_header);
  auto first = format_text("{}: {}", describe_rank(this->rank()), local_call.describe(sequence));
  auto second = format_text("{}: {}", describe_rank(rank), remote_call.describe(sequence + lead));
  if (rank < this->rank()) std::swap(first, second);
  revoke({ErrorKind::mismatch, rank,
          format_text("the ranks made different calls{}\n  {}\n  {}",
                      lead == 0 ? ":" : ", at the earlier of these or before:", first, second)});
}

void GroupContext::revoke_for_reclaimed_payload(const Flow& flow) {
  revoke({ErrorKind::aborted, rank(),
          format_text("the others have continued without {}, and {} has reclaimed the data that "
                      "it had not read",
                      describe_rank(rank()), describe_rank(flow.rank))});
}

std::optional<Failure> GroupContext::find_mismatch(int rank, const CallHistory& history,
                                                   int other_rank,
                                                   const CallHistory& other_history) const {
  if (history.hash == other_history.hash) return std::nullopt;
  const auto describe_last = [](const CallHistory& calls) {
    return calls.empty() ? "none" : calls.last_call.describe(calls.last_sequence);
  };
  return Failure{ErrorKind::mismatch, other_rank,
                 format_text("the ranks made different calls, at or before their last broadcast, "
                             "reduce, gather, scatter or scan:\n  {}: {}\n  {}: {}",
                             describe_rank(rank), describe_last(history), describe_rank(other_rank),
                             describe_last(other_history))};
}

void GroupContext::revoke_for_exception(const std::exception_ptr& exception) {
  std::string what = "an unknown exception";
  try {
    std::rethrow_exception(exception);
  } catch (const std::exception& error) {
    what = error.what();
  } catch (...) {
    // Described above.
  }
  revoke({ErrorKind::system, rank(),
          format_text("{} failed with an exception: {}", describe_rank(rank()), what)});
}

bool GroupContext::run_staging(const Operation& operation, void (Staging::*method)()) {
  try {
    if (operation.staging) (*operation.staging.*method)();
    return true;
  } catch (...) {
    revoke_for_exception(std::current_exception());
    return false;
  }
}

void GroupContext::set_error(Operation& operation, const Failure& failure) {
  is_failure_reported |= &failure == &failure_;
  const auto name = operation.type == Operation::Type::close
                        ? std::string_view("close")
                        : get_call_name(operation.signature.kind);
  const auto number = operation.sequence != 0 ? format_text(" #{}", operation.sequence) : "";
  operation.error = std::make_exception_ptr(
      Error(failure.kind, format_text("{}{} failed: {}", name, number, failure.reason),
            failure.rank, name, operation.sequence));
}

}  // namespace unisono
