#include "api/group_state.hpp"

#include <algorithm>

#include "base/wire.hpp"
#include "collectives/selection.hpp"
#include "unisono/group.hpp"

#include "base/text.hpp"

namespace unisono {
namespace {

std::vector<int> select_values(std::span<const int> values, std::span<const int> indices) {
  return std::ranges::to<std::vector>(indices |
                                      std::views::transform([&](int i) { return values[i]; }));
}

}  // namespace

GroupState::GroupState(std::shared_ptr<Endpoint> endpoint, std::uint64_t id, int rank,
                       std::vector<int> peers, Millis timeout)
    : endpoint_(std::move(endpoint)),
      scheduler_(*endpoint_->scheduler),
      topology_(rank, select_values(endpoint_->hosts, peers)),
      timeout_(timeout) {
  const auto chunk_config = selection::select_chunk_config(topology_);
  scheduler_.execute([&](ProgressEngine& engine) {
    communicator_ = engine.open({id, rank, std::move(peers), chunk_config.chunk_bytes,
                                 chunk_config.credit_window_bytes, endpoint_->on_root_cause});
  });
  ++endpoint_->open_group_count;
}

std::string GroupState::describe_route(int rank) {
  scheduler_.throw_if_forked();
  check_rank_in_world(rank, topology_.size());
  std::string route;
  GroupContext& context = communicator_->get_context();
  scheduler_.execute([&](ProgressEngine&) {
    route =
        context.get_router().get_transport().describe_route(context.get_membership().peers[rank]);
  });
  return route;
}

void GroupState::apply_options(Operation& operation, const CallOptions& options) const {
  scheduler_.throw_if_forked();
  if (closed_.load(std::memory_order_relaxed)) {
    const auto name = get_call_name(operation.signature.kind);
    throw Error(ErrorKind::aborted, format_text("{} failed: the group has been closed", name), -1,
                name);
  }
  operation.timeout = options.timeout.value_or(timeout_.load(std::memory_order_relaxed));
  check_timeout(operation.timeout);
  operation.staging = options.staging;
  if (options.staging && options.staging->is_slow())
    operation.is_small = operation.is_copy_only = false;
  if (options.ahead_of == nullptr || !options.ahead_of->operation_) return;
  const auto& fence = options.ahead_of->operation_;
  if (fence->type != Operation::Type::fence) {
    throw_invalid_argument(operation.signature.kind,
                           "ahead_of must be the Work of a fence, but is that of {}",
                           get_call_name(fence->signature.kind));
  }
  if (fence->communicator != communicator_.get())
    throw_invalid_argument(operation.signature.kind, "ahead_of is a fence of another group");
  operation.ahead_of = fence;
}

std::shared_ptr<std::byte> GroupState::allocate(std::size_t size) const {
  scheduler_.throw_if_forked();
  if (endpoint_->heap && size >= selection::min_zero_copy_bytes) {
    if (auto block = endpoint_->heap->allocate(size)) return block;
  }
  constexpr std::align_val_t alignment{64};
  return {static_cast<std::byte*>(::operator new(size, alignment)),
          [](std::byte* block) { ::operator delete(block, alignment); }};
}

std::optional<std::uint64_t> GroupState::export_memory(ConstBytes memory) {
  scheduler_.throw_if_forked();
  return endpoint_->heap ? endpoint_->heap->find_offset(memory) : std::nullopt;
}

std::shared_ptr<std::byte> GroupState::import_memory(int rank, std::uint64_t offset,
                                                     std::size_t size) {
  scheduler_.throw_if_forked();
  check_rank_in_world(rank, topology_.size());
  std::byte* memory = nullptr;
  GroupContext& context = communicator_->get_context();
  scheduler_.execute([&](ProgressEngine&) {
    if (BufferExporter* exporter = context.get_router().get_transport().get_exporter())
      memory = exporter->map_peer_buffer(context.get_membership().peers[rank], offset, size);
  });
  // The scheduler owns the transport, which owns the mapping.
  return memory != nullptr ? std::shared_ptr<std::byte>(endpoint_->scheduler, memory) : nullptr;
}

Work GroupState::submit_fence(const Work* ahead_of, std::optional<Millis> timeout) {
  const auto initialize = [](Operation& fence) {
    fence.signature.kind = CallKind::fence;
    fence.is_small = true;
  };
  return submit<Operation>({.async = true, .timeout = timeout, .ahead_of = ahead_of}, initialize,
                           Operation::Type::fence, communicator_.get());
}

bool GroupState::is_behind() {
  scheduler_.throw_if_forked();
  bool result = false;
  scheduler_.execute([&](ProgressEngine&) { result = communicator_->is_behind(); });
  return result;
}

Work GroupState::run_exchange(Message* send, Message* receive, const CallOptions& options) {
  if (options.async)
    throw_error(ErrorKind::invalid_argument, "send_receive: the call cannot be asynchronous");
  for (Message* message : {send, receive}) {
    if (message == nullptr) continue;
    apply_options(*message, options);
    message->staging = nullptr;  // It runs once for both.
  }
  if (options.staging) options.staging->before();
  if (send != nullptr && receive != nullptr) {
    if (Region(send->data).overlaps(Region(receive->data))) send->copy_input();
    // The peer needs the message first. But a blocking send to this rank would be buffered.
    send->rank == topology_.rank ? scheduler_.run_together(*receive, *send)
                                 : scheduler_.run_together(*send, *receive);
  } else if (Message* only = send != nullptr ? send : receive) {
    scheduler_.run(*only);
  }
  if (options.staging) options.staging->after();
  Work work;
  if (receive != nullptr) work.status_ = receive->get_status();
  return work;
}

std::unique_ptr<GroupState> GroupState::create_subgroup(std::span<const int> ranks,
                                                        std::string_view name) {
  scheduler_.throw_if_forked();
  const Membership& membership = communicator_->get_context().get_membership();
  std::vector<bool> is_listed(membership.peers.size());
  std::uint64_t subgroup_hash = wire::mix(membership.id, ranks.size());
  for (const int rank : ranks) {
    if (rank < 0 || rank >= topology_.size() || is_listed[rank]) {
      throw_error(ErrorKind::invalid_argument,
                  "subgroup: rank {} is listed twice, or is out of range for group size {}", rank,
                  topology_.size());
    }
    is_listed[rank] = true;
    subgroup_hash = wire::mix(subgroup_hash, static_cast<std::uint64_t>(rank));
  }
  if (!is_listed[topology_.rank]) {
    throw_error(ErrorKind::invalid_argument,
                "subgroup: rank {} is not among {}, and only members call this", topology_.rank,
                format_ranks(ranks));
  }
  subgroup_hash = wire::mix(subgroup_hash, name);

  const std::lock_guard lock(mutex_);
  if (closed_) throw_error(ErrorKind::aborted, "subgroup: the group has been closed");
  const auto local_rank =
      static_cast<int>(std::ranges::find(ranks, topology_.rank) - ranks.begin());
  // Consecutive ids take one entry in ClosedContexts.
  auto child = std::make_unique<GroupState>(
      endpoint_, wire::mix(~subgroup_hash, 0) + subgroup_counts_[subgroup_hash]++, local_rank,
      select_values(membership.peers, ranks), timeout_);
  child->parent_ranks.assign(ranks.begin(), ranks.end());
  return child;
}

Decision GroupState::run_vote(Decision proposal, const VoteOptions& options) {
  Vote vote(communicator_.get());
  vote.decision = std::move(proposal);
  vote.decision.missing.insert(options.without.begin(), options.without.end());
  vote.allow_minority = options.allow_minority;
  for (const int rank : options.without) {
    check_rank(CallKind::agree, "excluded", rank, topology_.size());
    if (rank == topology_.rank) {
      throw_invalid_argument(CallKind::agree, "rank {} is excluded, and only the others call this",
                             rank);
    }
  }
  apply_options(vote, {.timeout = options.timeout});
  scheduler_.run(vote);
  return vote.decision;
}

Options GroupState::get_options() const {
  Options options = endpoint_->options;
  options.timeout = timeout_;
  return options;
}

void GroupState::abort(std::string_view reason) {
  if (!is_forked()) scheduler_.execute([&](ProgressEngine&) { communicator_->abort(reason); });
}

void GroupState::abort(const Failure& failure) {
  if (is_forked()) return;
  scheduler_.execute([&](ProgressEngine&) {
    communicator_->abort(failure);
    communicator_->get_context().is_failure_reported = true;  // The caller has the error.
  });
}

// A concurrent caller also waits for the pending calls, since it may free their buffers next.
void GroupState::close() {
  if (is_forked() || has_left_) return;
  std::unique_lock lock(mutex_);
  const bool is_first = !closed_.exchange(true);
  lock.unlock();
  Operation close_operation(Operation::Type::close, communicator_.get());
  std::exception_ptr error;
  try {
    scheduler_.run(close_operation);
  } catch (...) {
    error = std::current_exception();  // The rank has left the group regardless.
  }
  has_left_ = true;
  if (is_first && --endpoint_->open_group_count == 0) endpoint_->close();
  if (error) std::rethrow_exception(error);
}

}  // namespace unisono
