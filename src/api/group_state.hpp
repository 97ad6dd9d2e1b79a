// A group's lifetime, from opening its communicator to closing it, and the submission of calls.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "api/call.hpp"
#include "api/endpoint.hpp"
#include "api/message_call.hpp"
#include "unisono/work.hpp"

namespace unisono {

class GroupState {
 public:
  /// `peers` maps each rank to its peer index in the endpoint.
  GroupState(std::shared_ptr<Endpoint> endpoint, std::uint64_t id, int rank, std::vector<int> peers,
             Millis timeout);

  [[nodiscard]] const Topology& get_topology() const { return topology_; }
  [[nodiscard]] bool is_forked() const { return scheduler_.is_forked(); }
  /// Whether an exception is unwinding through the scope that created the group.
  [[nodiscard]] bool is_unwinding() const {
    return std::uncaught_exceptions() > initial_exception_count_;
  }
  [[nodiscard]] const Failure* get_failure() const {
    return communicator_->get_context().get_failure();
  }
  std::string describe_route(int rank);
  /// Returns the options for creating a group with the same configuration.
  [[nodiscard]] Options get_options() const;
  void set_timeout(Millis timeout) { timeout_ = timeout; }

  /// `arguments` are those of Call::set_arguments(), or none if the collective has no buffers.
  template <CallKind Kind, class... Arguments>
  Work submit_collective(const CallOptions& options, const Arguments&... arguments) {
    static_assert(is_collective(Kind));
    const auto initialize = [&](Call& call) {
      if constexpr (get_descriptor(Kind).input != Shape::none)
        call.set_arguments<Kind>(arguments...);
      if (options.layout != 0) call.set_layout(options.layout);
      call.signature.format = options.format % (1U << format_bit_count);
      call.finalize();
      if (options.staging) call.offer_segments(*options.staging);
    };
    return submit<Call>(options, initialize, communicator_.get(), topology_, tree_, Kind);
  }
  /// `payload` is an argument of set_payload().
  template <class Payload>
  Work submit_message(CallKind kind, const Payload& payload, Address address,
                      const CallOptions& options) {
    const auto initialize = [&](Message& message) {
      set_message(message, kind, payload, address, options);
    };
    return submit<Message>(options, initialize, communicator_.get());
  }
  template <class Input, class Output>
  Work send_and_receive(const Input& input, Address destination, const Output& output,
                        Address source, const CallOptions& options) {
    std::optional<Message> send;
    std::optional<Message> receive;
    if (destination.rank != no_rank)
      set_message(send.emplace(communicator_.get()), CallKind::send, input, destination, options);
    if (source.rank != no_rank)
      set_message(receive.emplace(communicator_.get()), CallKind::receive, output, source, options);
    return run_exchange(send ? &*send : nullptr, receive ? &*receive : nullptr, options);
  }
  Work submit_fence(const Work* ahead_of, std::optional<Millis> timeout);
  bool is_behind();
  Decision run_vote(Decision proposal, const VoteOptions& options);

  std::shared_ptr<std::byte> allocate(std::size_t size) const;
  std::optional<std::uint64_t> export_memory(ConstBytes memory);
  std::shared_ptr<std::byte> import_memory(int rank, std::uint64_t offset, std::size_t size);
  std::unique_ptr<GroupState> create_subgroup(std::span<const int> ranks, std::string_view name);
  /// `reason` follows this rank's description in the other ranks' errors.
  void abort(std::string_view reason);
  void abort(const Failure& failure);
  void close();

  std::vector<int> parent_ranks;

 private:
  template <class OperationType, class Initialize, class... Args>
  Work submit(const CallOptions& options, Initialize initialize, Args&&... args) {
    Work work;
    if (options.async) {
      auto operation = std::make_shared<OperationType>(std::forward<Args>(args)...);
      initialize(*operation);
      apply_options(*operation, options);
      if (options.validates_only) return work;
      operation->initial_exception_count = std::uncaught_exceptions();
      work.scheduler_ = endpoint_->scheduler;
      work.operation_ = std::move(operation);
      scheduler_.start(work.operation_);
      // If close() raced with this call, no worker may remain to reject it, so poll once here.
      if (closed_) scheduler_.execute([](ProgressEngine&) {});
    } else {
      OperationType operation(std::forward<Args>(args)...);
      initialize(operation);
      apply_options(operation, options);
      scheduler_.run(operation);
      work.status_ = operation.get_status();
    }
    return work;
  }

  template <class Payload>
  void set_message(Message& message, CallKind kind, const Payload& payload, Address address,
                   const CallOptions& options) const {
    message.signature.kind = kind;
    set_payload(message, payload);
    set_address(message, address, topology_.size());
    message.is_small = message.get_size() <= max_small_bytes;
    message.timeout_starts_at_wait = options.timeout_starts_at_wait;
    message.allows_shorter_message = options.allows_shorter_message;
  }
  /// Either message may be null.
  Work run_exchange(Message* send, Message* receive, const CallOptions& options);
  void apply_options(Operation& operation, const CallOptions& options) const;

  const std::shared_ptr<Endpoint> endpoint_;
  ProgressScheduler& scheduler_;
  const Topology topology_;
  Tree tree_;
  std::unique_ptr<Communicator> communicator_;
  std::atomic<Millis> timeout_;
  std::atomic<bool> closed_{false};
  std::atomic<bool> has_left_{false};
  const int initial_exception_count_ = std::uncaught_exceptions();

  std::mutex mutex_;  // Guards `subgroup_counts_`, and orders create_subgroup() with close().
  std::map<std::uint64_t, std::uint64_t> subgroup_counts_;  // By hash of the ranks and name.
};

}  // namespace unisono
