#include "runtime/communicator.hpp"

#include "base/text.hpp"

namespace unisono {

void Communicator::start(Operation& operation) {
  if (operation.type == Operation::Type::close) {
    close_.add_request(operation);
    if (!std::exchange(is_closing_, true) && group_.get_failure() == nullptr)
      tag_matcher_.stop_receiving(get_closed_failure());
  } else if (is_closing_) {
    group_.complete_operation(operation, &get_closed_failure());
  } else if (operation.type != Operation::Type::message) {
    const auto fence = std::move(operation.ahead_of);
    fence && !fence->has_ended ? collectives_.insert_before(*fence, operation)
                               : collectives_.push(operation);
  } else if (group_.get_failure() != nullptr) {
    group_.complete_operation(operation, group_.get_failure());
  } else {
    recorder_.record_start(operation);
    tag_matcher_.start(static_cast<Message&>(operation));
  }
}

bool Communicator::try_run_inline(Collective& operation, bool may_spin) {
  collectives_.push(operation);
  step_.may_spin = may_spin;
  try {
    begin_collective(operation);
  } catch (...) {
    group_.revoke_for_exception(std::current_exception());
  }
  step_.may_spin = false;
  if (!try_finish_collective()) return false;
  group_.set_result(collectives_.pop(), nullptr);
  return true;
}

bool Communicator::try_finish_collective() {
  if (step_.exception) group_.revoke_for_exception(step_.exception);
  if (group_.get_failure() != nullptr || !task_.is_done() || !step_.flush_sends()) return false;
  task_ = {};
  is_running_ = false;
  return true;
}

bool Communicator::poll() {
  bool progressed = false;
  try {
    if (!collectives_.empty()) progressed |= poll_collectives();
    if (group_.get_failure() == nullptr && !tag_matcher_.get_pending_messages().empty())
      progressed |= tag_matcher_.poll();
  } catch (...) {
    group_.revoke_for_exception(std::current_exception());
  }
  if (group_.get_failure() != nullptr) progressed |= fail_operations();
  if (close_.has_requests() && !has_pending_operations()) progressed |= close_.poll();
  return progressed;
}

bool Communicator::poll_collectives() {
  Operation& operation = collectives_.front();
  if (operation.type == Operation::Type::vote) return poll_vote(static_cast<Vote&>(operation));
  if (group_.get_failure() != nullptr) return false;
  if (operation.type == Operation::Type::fence) {
    if (!operation.is_lifted) return false;
  } else {
    const bool is_new = !is_running_;
    if (is_new) begin_collective(static_cast<Collective&>(operation));
    const bool progressed = is_new || step_.poll();
    if (!try_finish_collective()) return progressed;
  }
  group_.complete_operation(collectives_.pop(), nullptr);
  return true;
}

void Communicator::begin_collective(Collective& operation) {
  recorder_.record_start(operation);
  watchdog_.begin_call(operation);
  if (operation.staging) group_.run_staging(operation, &Staging::before);
  if (group_.get_failure() != nullptr) return;
  step_.begin(operation);
  task_ = operation.run(step_);
  is_running_ = true;
  task_.start();
}

bool Communicator::poll_vote(Vote& vote) {
  bool progressed = !std::exchange(is_voting_, true);
  if (progressed) {
    recorder_.record_start(vote);
    watchdog_.begin_call(vote);
    if (group_.get_failure() == nullptr) vote.history = watchdog_.get_history();
    agreement_.begin_vote(vote);
  }
  if (!agreement_.has_ended()) progressed |= agreement_.poll();
  if (!agreement_.has_ended()) return progressed;
  is_voting_ = false;
  group_.is_failure_reported = group_.get_failure() != nullptr;
  group_.complete_operation(collectives_.pop(), agreement_.get_failure());
  return true;
}

// Votes still run in a failed group. An operation behind a vote fails when it reaches the front.
bool Communicator::fail_operations() {
  const auto must_fail_front = [&] {
    return !collectives_.empty() && collectives_.front().type != Operation::Type::vote;
  };
  if (!must_fail_front() && tag_matcher_.get_pending_messages().empty()) return false;
  step_.cancel();
  task_ = {};
  is_running_ = false;
  while (must_fail_front()) {
    Operation& operation = collectives_.pop();
    if (operation.type == Operation::Type::collective && operation.sequence == 0)
      watchdog_.begin_call(operation);
    group_.complete_operation(operation, group_.get_failure());
  }
  tag_matcher_.fail_all();
  return true;
}

void Communicator::wake() {
  if (schedule.state == Schedule::State::dormant)
    group_.get_resources().woken_communicators.push_back(this);
}

void Communicator::lift(Operation& fence) {
  fence.is_lifted = true;
  wake();
}

void Communicator::abort(std::string_view reason) {
  abort(Failure{ErrorKind::aborted, group_.rank(),
                format_text("{} {}", group_.describe_rank(group_.rank()), reason)});
}

void Communicator::abort(const Failure& failure) {
  wake();
  group_.revoke(failure);
  if (collectives_.contains_type(Operation::Type::vote)) agreement_.resign(failure);
}

void Communicator::process_timers(Instant now) {
  close_.process_timers(now);
  if (!agreement_.has_ended()) agreement_.process_timers(now);
  if (group_.get_failure() != nullptr) return;
  if (is_running_) {
    watchdog_.check_collective(collectives_.front(), step_, now);
  } else if (!collectives_.empty() && collectives_.front().type == Operation::Type::fence) {
    watchdog_.check_fence(collectives_.front(), now);
  }
  watchdog_.check_messages(tag_matcher_.get_pending_messages(), is_closing_, now);
}

void Communicator::append_pending_operations(std::vector<PendingOperation>& pending) {
  constexpr std::size_t max_listed_messages = 8;
  const auto append = [&](Operation& operation, std::vector<int> ranks) {
    for (int& rank : ranks) rank = group_.get_membership().peers[rank];
    pending.push_back({OperationRecord(group_.get_group_index(), operation),
                       operation.get_elapsed(recorder_.get_time()), std::move(ranks)});
  };
  if (is_running_) append(collectives_.front(), watchdog_.get_awaited_ranks());
  if (is_voting_) append(collectives_.front(), agreement_.get_awaited_ranks());
  for (Message* message :
       slice(std::span(tag_matcher_.get_pending_messages()), 0, max_listed_messages)) {
    append(*message, message->rank < 0 ? std::vector<int>() : std::vector{message->rank});
  }
}

Communicator::ReceiveState Communicator::get_receive_state() const {
  if (group_.get_failure() != nullptr) return ReceiveState::discarding;
  const bool is_polled = schedule.state != Schedule::State::dormant;
  return is_running_ && is_polled ? ReceiveState::reading : ReceiveState::buffering;
}

std::byte* Communicator::get_destination(int peer, const FrameHeader& header) {
  const Flow* flow = group_.find_flow_of_peer(peer);
  if (flow == nullptr || group_.get_failure() != nullptr) return nullptr;
  return tag_matcher_.get_destination(*flow, header);
}

void Communicator::handle_reclaimed_payload(int peer) {
  wake();
  if (const Flow* flow = group_.find_flow_of_peer(peer)) group_.revoke_for_reclaimed_payload(*flow);
}

void Communicator::handle_frame(int peer, const FrameHeader& header, const std::byte* payload) {
  Flow* flow = group_.find_flow_of_peer(peer);
  if (flow == nullptr) return;
  wake();
  try {
    deliver_frame(*flow, header, payload);
  } catch (const Error&) {
    group_.revoke_for_exception(std::current_exception());
  }
}

void Communicator::deliver_frame(Flow& flow, const FrameHeader& header, const std::byte* payload) {
  const FrameKind kind = get_frame_kind(header);
  if (kind == FrameKind::leave) {
    flow.has_left = true;
    flow.final_history = CallHistory::decode(to_string_view({payload, header.size}));
    return;
  }
  if (close_.has_left()) return close_.handle_frame(flow, header);
  if (kind == FrameKind::ballot) return agreement_.handle_frame(flow.rank, header, payload);
  if (kind == FrameKind::notice) return agreement_.handle_notice(flow.rank, header.sequence);
  if (group_.get_failure() != nullptr) {
    // The sender had no link to this rank when the failure was broadcast.
    if (needs_reply(header)) group_.send_failure(flow);
    return;
  }
  switch (kind) {
    case FrameKind::chunk:
      return flow.queue_unexpected(header, payload);
    case FrameKind::buffer_export:
      if (header.size != sizeof flow.export_handle) return;
      flow.export_call = header;
      return copy_bytes(reinterpret_cast<std::byte*>(&flow.export_handle), payload, header.size);
    case FrameKind::credit:
      return flow.handle_credit();
    case FrameKind::probe:
    case FrameKind::status_reply:
      return watchdog_.handle_frame(flow, header, payload);
    case FrameKind::revoke:
      return group_.revoke({static_cast<ErrorKind>(header.type_bits),
                            header.root_or_tag < group_.size() ? header.root_or_tag : -1,
                            std::string(to_string_view({payload, header.size}))});
    default:
      return tag_matcher_.handle_frame(flow, header, payload);
  }
}

}  // namespace unisono
