// A group's membership, its flows and its failure state.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>

#include "kernels/thread_pool.hpp"
#include "protocol/flow.hpp"
#include "protocol/operation.hpp"
#include "unisono/error.hpp"

namespace unisono {

struct Membership {
  /// The same on all members, and unique among all past and present groups.
  std::uint64_t id = 0;
  int rank = 0;
  /// The transport's peer index for each rank.
  std::vector<int> peers;
  std::size_t chunk_bytes = 0;
  /// See Flow. At least four chunks, which is as far ahead as any algorithm sends.
  std::size_t credit_window_bytes = 0;
  /// Called with the responsible peer if the group fails because another rank exits or aborts.
  std::function<void(int peer)> on_root_cause = nullptr;

  /// The size of each chunk of `size` bytes but the last, which is nearly as large. A short chunk
  /// would transfer a pair slot while most of its cache lines stayed in the sender's cache.
  [[nodiscard]] std::size_t get_chunk_size(std::size_t size) const {
    if (size <= chunk_bytes) return size;
    return std::min(chunk_bytes, round_up(divide_up(size, divide_up(size, chunk_bytes)), 256));
  }
};

struct Failure {
  ErrorKind kind = ErrorKind::system;
  int rank = -1;
  /// Must not depend on the reporting rank, since it is forwarded unchanged.
  std::string reason;
};

/// The state shared by all groups of a rank.
struct SharedResources {
  Router router;
  ThreadPool thread_pool = {};
  /// Completed operations whose callers have not been notified yet.
  OperationQueue completed = {};
  /// Dormant communicators that have work to do. See PollSet.
  std::vector<Communicator*> woken_communicators = {};
  int opened_group_count = 0;
};

class GroupContext {
 public:
  GroupContext(SharedResources& resources, Membership membership);

  [[nodiscard]] SharedResources& get_resources() const { return resources_; }
  [[nodiscard]] Router& get_router() const { return resources_.router; }
  /// See OperationRecord::group_index.
  [[nodiscard]] int get_group_index() const { return group_index_; }
  [[nodiscard]] const Membership& get_membership() const { return membership_; }
  [[nodiscard]] int rank() const { return membership_.rank; }
  [[nodiscard]] int size() const { return static_cast<int>(membership_.peers.size()); }

  /// Starts connecting on first use.
  Flow& get_flow(int rank) { return flows_[rank] ? *flows_[rank] : open_flow(rank); }
  /// Null if `peer` is not a member.
  Flow* find_flow_of_peer(int peer);
  /// The flows to all members to which this rank has a link.
  std::vector<Flow*> get_linked_flows();

  /// "rank 2 (pid 8731 on node-b)"
  [[nodiscard]] std::string describe_rank(int rank) const;

  /// Null unless the group has failed. Thread-safe: the load pairs with the store in
  /// fail_locally().
  [[nodiscard]] const Failure* get_failure() const {
    return has_failed_.load(std::memory_order_acquire) ? &failure_ : nullptr;
  }
  /// Fails the group on this rank. Only the first failure counts. Operations fail at the next poll.
  void fail_locally(Failure failure);
  /// Fails the group and notifies the other members, which forward the failure.
  void revoke(Failure failure);
  void revoke_for_loss(const Flow& flow);
  void revoke_for_mismatch(const Signature& local_call, std::uint64_t sequence, int rank,
                           const FrameHeader& remote_header);
  void revoke_for_reclaimed_payload(const Flow& flow);
  /// The failure, if the two ranks made different calls.
  [[nodiscard]] std::optional<Failure> find_mismatch(int rank, const CallHistory& history,
                                                     int other_rank,
                                                     const CallHistory& other_history) const;
  void revoke_for_exception(const std::exception_ptr& exception);
  void send_failure(Flow& flow) const;

  /// Runs a Staging method of the operation. False if it threw, which revokes the group.
  bool run_staging(const Operation& operation, void (Staging::*method)());
  /// Sets the result and queues `operation` for its caller. `failure` is null on success.
  void complete_operation(Operation& operation, const Failure* failure) {
    set_result(operation, failure);
    operation.has_ended = true;
    resources_.completed.push(operation);
  }
  /// Like complete_operation(), without queuing it.
  void set_result(Operation& operation, const Failure* failure) {
    if (failure == nullptr && operation.staging && !run_staging(operation, &Staging::after)) {
      failure = &failure_;
    }
    if (failure != nullptr) set_error(operation, *failure);
    if (operation.type != Operation::Type::fence) operation.group_index = group_index_;
  }
  void set_error(Operation& operation, const Failure& failure);

  /// Whether a call has failed or a vote has ended since the group failed.
  bool is_failure_reported = false;

 private:
  Flow& open_flow(int rank);

  SharedResources& resources_;
  int group_index_;
  Membership membership_;
  std::vector<std::unique_ptr<Flow>> flows_;
  std::vector<std::pair<int, int>> rank_of_peer_;  // Sorted.
  Failure failure_;
  std::atomic<bool> has_failed_{false};
};

}  // namespace unisono
