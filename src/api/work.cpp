#include "unisono/work.hpp"

#include "runtime/progress_scheduler.hpp"

namespace unisono {
namespace {

Instant get_wait_deadline(Millis timeout) {
  return timeout == Millis::max() ? Instant::max() : deadline_after(timeout);
}

/// Marks operations as awaited for its lifetime. A wait for any of them leaves the others pending.
class AwaitedScope {
 public:
  AwaitedScope() = default;
  AwaitedScope(const AwaitedScope&) = delete;
  AwaitedScope& operator=(const AwaitedScope&) = delete;
  ~AwaitedScope() {
    for (Operation* operation : operations_)
      operation->is_awaited.store(false, std::memory_order_relaxed);
  }

  void add(Operation& operation) {
    if (!operation.is_awaited.exchange(true, std::memory_order_relaxed))
      operations_.push_back(&operation);
  }

 private:
  std::vector<Operation*> operations_;
};

}  // namespace

Work::Work(const Work& other)
    : scheduler_(other.scheduler_), operation_(other.operation_), status_(other.status_) {
  if (operation_) ++operation_->handle_count;
}

// A Work is declared after its buffers, so stack unwinding destroys it first, and it must cancel
// the call. A Staging owns its buffers, so its calls continue.
void Work::release() noexcept {
  Operation& operation = *operation_;
  if (--operation.handle_count != 0 || operation.is_done || operation.staging) return;
  if (std::uncaught_exceptions() <= operation.initial_exception_count) return;
  if (operation.type == Operation::Type::fence || scheduler_->is_forked()) return;
  scheduler_->cancel(operation, "cancelled a pending call because of an exception");
}

bool Work::done() const { return !operation_ || scheduler_->test_operation(*operation_); }

void Work::wait() const { (void)wait_for(Millis::max()); }

bool Work::wait_for(Millis timeout) const {
  if (operation_ && !operation_->is_done &&
      !scheduler_->wait(*operation_, get_wait_deadline(timeout)))
    return false;
  if (const auto failure = error()) std::rethrow_exception(failure);
  return true;
}

std::exception_ptr Work::error() const {
  return operation_ && operation_->is_done ? operation_->error : nullptr;
}

MessageStatus Work::get_status() const {
  if (!operation_) return status_;
  return operation_->is_done && !error() ? operation_->get_status() : MessageStatus();
}

void Work::lift() const {
  if (done() || operation_->type != Operation::Type::fence || scheduler_->is_forked()) return;
  scheduler_->execute([&](ProgressEngine&) {
    if (!operation_->has_ended) operation_->communicator->lift(*operation_);
  });
}

void Work::then(std::function<void(std::exception_ptr)> callback) const {
  if (operation_) {
    scheduler_->add_callback(*operation_, std::move(callback));
  } else {
    callback(nullptr);
  }
}

void wait_all(std::span<const Work> works) { (void)wait_all_for(works, Millis::max()); }

bool wait_all_for(std::span<const Work> works, Millis timeout) {
  const Instant deadline = get_wait_deadline(timeout);
  return std::ranges::all_of(works, [&](const Work& work) {
    return work.wait_for(timeout == Millis::max() ? timeout : time_until(deadline));
  });
}

std::size_t wait_any(std::span<const Work> works) {
  return wait_any_for(works, Millis::max()).value_or(0);
}

std::optional<std::size_t> wait_any_for(std::span<const Work> works, Millis timeout) {
  if (works.empty()) throw Error(ErrorKind::invalid_argument, "wait_any: `works` is empty");
  const auto is_done = [](const Work& work) {
    return !work.operation_ || work.operation_->is_done;
  };
  if (std::ranges::none_of(works, is_done)) {
    std::vector<Operation*> operations;
    AwaitedScope awaited;
    for (const Work& work : works) {
      operations.push_back(work.operation_.get());
      if (timeout == Millis::max()) awaited.add(*work.operation_);
      // This thread drives one scheduler. The others leave their operations to a worker.
      if (work.scheduler_ != works[0].scheduler_) (void)work.done();
    }
    works[0].scheduler_->wait(*operations[0], get_wait_deadline(timeout),
                              std::span(operations).subspan(1));
  }
  const auto found = std::ranges::find_if(works, is_done);
  if (found == works.end()) return std::nullopt;
  found->wait();
  return static_cast<std::size_t>(found - works.begin());
}

}  // namespace unisono
