// All of one rank's groups as a single state machine. It has no thread and never blocks, so a
// simulator can run a thousand ranks in any order.
#pragma once

#include "runtime/poll_set.hpp"

namespace unisono {

class ProgressEngine {
 public:
  explicit ProgressEngine(Transport& transport)
      : resources_{{transport, [this](std::uint64_t id) { return get_rank_status(id); }}} {}
  ProgressEngine(const ProgressEngine&) = delete;
  ProgressEngine& operator=(const ProgressEngine&) = delete;

  /// The communicator must be closed before it is destroyed, unless the engine is destroyed first.
  std::unique_ptr<Communicator> open(Membership membership) {
    const auto id = membership.id;
    auto communicator =
        std::make_unique<Communicator>(resources_, recorder_, std::move(membership));
    resources_.router.open(id, *communicator);
    return communicator;
  }

  void start(Operation& operation) {
    if (operation.type == Operation::Type::command) {
      try {
        static_cast<Command&>(operation).action();
      } catch (...) {
        operation.error = std::current_exception();
      }
      return resources_.completed.push(operation);
    }
    operation.communicator->start(operation);
    poll_set_.activate(*operation.communicator);
  }

  /// Like start(). Returns true if the operation has already completed, bypassing pop_completed().
  bool try_run_inline(Operation& operation, bool may_spin) {
    Communicator* communicator = operation.communicator;
    if (operation.type != Operation::Type::collective || is_busy() || has_completed() ||
        !communicator->is_open()) {
      start(operation);
      return false;
    }
    const bool is_done =
        communicator->try_run_inline(static_cast<Collective&>(operation), may_spin);
    is_done ? recorder_.record_end(operation.group_index, operation)
            : poll_set_.activate(*communicator);
    resources_.router.end_round(true);
    return is_done;
  }

  /// Polls the pending operations once. Returns whether any made progress.
  bool poll() { return resources_.router.end_round(poll_set_.poll()); }

  /// Reads all frames that have arrived, including unexpected ones. Call poll() afterwards.
  void drain() { resources_.router.drain(); }

  void process_timers(Instant now) {
    recorder_.advance_to(now);
    poll_set_.process_timers(now);
  }

  [[nodiscard]] bool is_busy() const { return poll_set_.is_busy(); }
  [[nodiscard]] bool is_urgent() const { return poll_set_.is_urgent(); }
  [[nodiscard]] bool has_collectives() const { return poll_set_.has_collectives(); }
  [[nodiscard]] bool has_completed() const { return !resources_.completed.empty(); }
  Operation& pop_completed() {
    Operation& operation = resources_.completed.pop();
    if (operation.group_index >= 0) recorder_.record_end(operation.group_index, operation);
    return operation;
  }

  FlightRecorder& get_recorder() { return recorder_; }
  [[nodiscard]] const Router& get_router() const { return resources_.router; }
  ThreadPool& get_thread_pool() { return resources_.thread_pool; }
  std::vector<PendingOperation> list_pending_operations() {
    return poll_set_.list_pending_operations();
  }

 private:
  Router::RankStatus get_rank_status(std::uint64_t context_id);

  SharedResources resources_;
  FlightRecorder recorder_;
  PollSet poll_set_{resources_};
};

}  // namespace unisono
