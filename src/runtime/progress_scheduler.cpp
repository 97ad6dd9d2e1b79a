#include "runtime/progress_scheduler.hpp"

#include "base/text.hpp"
#include "os/thread.hpp"

namespace unisono {
namespace {

using std::chrono::microseconds;

// A blocked caller has no other work, and a wakeup costs tens of microseconds on both sides. A
// worker competes for CPU time with the computation that it should overlap.
constexpr Backoff::Limits caller_backoff{microseconds(20), microseconds(2000)};
constexpr Backoff::Limits oversubscribed_backoff{microseconds(0), microseconds(2000)};
constexpr Backoff::Limits worker_backoff{microseconds(20), microseconds(100)};
// Approximately the cost of waking a worker.
constexpr Backoff::Limits small_call_backoff{microseconds(5), microseconds(0)};

constexpr Millis check_interval{2};

}  // namespace

ProgressScheduler::ProgressScheduler(std::unique_ptr<Transport> transport, Config config)
    : transport_(std::move(transport)),
      config_(std::move(config)),
      engine_(*transport_),
      callback_pool_(
          [this] { return os::start_thread([self = shared_from_this()] { self->run_worker(); }); },
          [this] { return needs_driver(); }) {
  engine_.get_thread_pool().set_idle_core_count(config_.cores_per_rank - 1);
  yield_monitor_.on_yield = std::bind_front(&Transport::handle_yield, transport_.get());
}

std::shared_ptr<ProgressScheduler> ProgressScheduler::create(std::unique_ptr<Transport> transport,
                                                             Config config) {
  // A forked child leaks it: it has none of the threads, and shares the event loop's kernel state.
  std::shared_ptr<ProgressScheduler> scheduler(
      new ProgressScheduler(std::move(transport), std::move(config)), [](ProgressScheduler* self) {
        if (!self->is_forked()) delete self;
      });
  scheduler->callback_pool_.wake_worker();
  return scheduler;
}

void ProgressScheduler::throw_if_forked() const {
  if (!is_forked()) return;
  throw_error(ErrorKind::invalid_argument,
              "this group belongs to the process that this one was forked from; a child process "
              "must initialize its own group");
}

void ProgressScheduler::run(Operation& operation) {
  const bool is_driver = try_become_driver();
  operation.is_awaited.store(true, std::memory_order_relaxed);
  if (is_driver) {
    poll_inbox();
    if (engine_.try_run_inline(operation, !config_.is_oversubscribed())) {
      if (are_timers_due_.load(std::memory_order_relaxed)) process_timers(Millis(0));
      release_driver();
      wake_worker_if_needed();
      if (operation.error) std::rethrow_exception(operation.error);
      return;
    }
  } else {
    enqueue_operation(operation);
  }
  wait_or_abort(std::array{&operation}, is_driver);
}

void ProgressScheduler::run_together(Operation& first, Operation& second) {
  const std::array operations{&first, &second};
  const bool is_driver = try_become_driver();
  if (is_driver) poll_inbox();
  for (Operation* operation : operations) {
    operation->is_awaited.store(true, std::memory_order_relaxed);
    is_driver ? engine_.start(*operation) : enqueue_operation(*operation);
  }
  wait_or_abort(operations, is_driver);
}

void ProgressScheduler::wait_or_abort(std::span<Operation* const> operations, bool is_driver) {
  try {
    for (Operation* operation : operations) {
      wait_until_done(*operation,
                      {.is_driver = std::exchange(is_driver, false),
                       .is_interruptible = operation->type != Operation::Type::command});
    }
  } catch (...) {
    // Interrupted. Unwinding destroys the operations and their buffers, so they must complete.
    execute([&](ProgressEngine&) { operations[0]->communicator->abort("was interrupted"); });
    for (Operation* operation : operations)
      wait_until_done(*operation, {.is_interruptible = false});
    throw;
  }
  for (const Operation* operation : operations) {
    if (operation->error) std::rethrow_exception(operation->error);
  }
}

void ProgressScheduler::cancel(Operation& operation, std::string_view reason) {
  execute([&](ProgressEngine&) {
    if (!operation.has_ended) operation.communicator->abort(reason);
  });
  wait_until_done(operation, {.is_interruptible = false});
}

void ProgressScheduler::execute(const std::function<void(ProgressEngine&)>& action) {
  Command command([&] { action(engine_); });
  run(command);
}

// How long the calling thread polls an asynchronous call, if at all. With no idle core, a worker
// would share one with the computation, and might run when the other ranks' workers do not. So the
// caller waits for those ranks for about as long as the copy will take.
std::optional<Backoff::Limits> ProgressScheduler::get_inline_backoff(
    const Operation& operation) const {
  if (operation.is_small)
    return config_.is_oversubscribed() ? Backoff::Limits{} : small_call_backoff;
  if (!operation.is_copy_only || config_.cores_per_rank != 1) return std::nullopt;
  constexpr std::size_t bytes_per_microsecond = 10'000;
  const auto bytes = static_cast<const Collective&>(operation).bytes;
  return {{caller_backoff.spin_duration,
           worker_backoff.yield_duration + microseconds(bytes / bytes_per_microsecond)}};
}

void ProgressScheduler::start(const std::shared_ptr<Operation>& operation) {
  operation->self = operation;
  const auto limits = get_inline_backoff(*operation);
  if (limits && !has_urgent_work_ && try_become_driver()) {
    poll_inbox();
    engine_.start(*operation);
    // A send usually follows a small receive, and copying a message now would delay it.
    const bool is_posted_receive = operation->signature.kind == CallKind::receive &&
                                   !engine_.has_completed() && !engine_.is_urgent() &&
                                   operation->communicator->is_open();
    for (Backoff backoff = make_backoff(*limits); !is_posted_receive && !operation->is_done;) {
      if (poll()) {
        wait_duration_ += backoff.take_idle_duration();
        backoff.reset();
      } else if (!engine_.is_urgent() || !backoff.pause()) {
        wait_duration_ += backoff.take_idle_duration();
        break;
      }
    }
    release_driver();
  } else {
    enqueue_operation(*operation);
  }
  wake_worker_if_needed();
}

bool ProgressScheduler::wait(Operation& operation, Instant deadline,
                             std::span<Operation* const> alternatives) {
  throw_if_forked();
  wait_until_done(operation, {.deadline = deadline, .alternatives = alternatives});
  return operation.is_done;
}

void ProgressScheduler::add_callback(Operation& operation,
                                     std::function<void(std::exception_ptr)> callback) {
  if (!test_operation(operation)) {
    throw_if_forked();
    const std::lock_guard lock(mutex_);
    if (!operation.is_done) return operation.callbacks.push_back(std::move(callback));
  }
  callback(operation.error);
}

// A program that observes messages without waiting needs a worker to poll small receives too.
bool ProgressScheduler::test_operation(const Operation& operation) {
  if (!operation.is_done && operation.type == Operation::Type::message && !polls_receives_ &&
      !is_forked() && !polls_receives_.exchange(true))
    callback_pool_.wake_worker();
  return operation.is_done;
}

void ProgressScheduler::wait_until_done(Operation& operation, WaitOptions options) {
  auto& [deadline, is_driver, is_interruptible, alternatives] = options;
  Backoff backoff =
      make_backoff(config_.is_oversubscribed() ? oversubscribed_backoff : caller_backoff);
  const auto is_done = [&] {
    return operation.is_done || std::ranges::any_of(alternatives, [](Operation* other) {
             return other->is_done.load();
           });
  };
  Instant next_interrupt_check;
  if (deadline == Instant::max()) operation.is_awaited.store(true, std::memory_order_relaxed);
  while (is_driver || !is_done()) {
    if (std::exchange(is_driver, false) || try_become_driver()) {
      wait_duration_ += drive_until(backoff, deadline, is_done);
      release_driver();
    } else {
      std::unique_lock lock(mutex_);
      ++waiter_count_;
      if (is_driver_asleep_) transport_->wake();
      waiter_condition_.wait_until(lock, std::min(deadline, deadline_after(tick_interval)),
                                   [&] { return is_done() || !has_driver_; });
      --waiter_count_;
    }
    if (is_done()) break;
    const Instant now = Clock::now();
    if (now >= deadline) break;
    if (next_interrupt_check == Instant{}) next_interrupt_check = now + tick_interval;
    if (is_interruptible && config_.check_interrupt && now >= next_interrupt_check) {
      next_interrupt_check = now + tick_interval;
      try {
        config_.check_interrupt();
      } catch (...) {
        wake_worker_if_needed();
        throw;
      }
    }
  }
  wake_worker_if_needed();
}

// Returns once `is_done()`, or after process_timers(), which runs at least once per tick. The
// result is the time that it spent without progress.
template <class Predicate>
Clock::duration ProgressScheduler::drive_until(Backoff& backoff, Instant deadline,
                                               Predicate is_done) noexcept {
  Clock::duration idle_duration{};
  while (true) {
    const bool progressed = poll();
    if (is_done()) break;
    if (are_timers_due_.load(std::memory_order_relaxed)) {
      process_timers(Millis(0));
      break;
    }
    if (progressed) {
      idle_duration += backoff.take_idle_duration();
      backoff.reset();
    } else if (transport_->is_connecting() || !backoff.pause()) {
      // Unread frames may occupy capacity that a peer needs, or precede the awaited frame.
      engine_.drain();
      if (!poll()) {
        process_timers(std::min(tick_interval, time_until(deadline)));
        break;
      }
      if (is_done()) break;
    }
  }
  return idle_duration + backoff.take_idle_duration();
}

void ProgressScheduler::process_timers(Millis timeout) {
  are_timers_due_ = false;
  const Instant now = Clock::now();
  if (now >= next_check_at_) {
    engine_.process_timers(now);
    // This visits every pending call, so limit it to about a tenth of the time.
    next_check_at_ = now + std::max<Clock::duration>(check_interval, 10 * (Clock::now() - now));
    if (poll()) timeout = Millis(0);
  }
  is_driver_asleep_ = true;
  transport_->wait(has_inbox_ ? Millis(0) : timeout);
  is_driver_asleep_ = false;
  if (timeout == Millis(0)) engine_.drain();
}

bool ProgressScheduler::poll() {
  poll_inbox();
  const bool progressed = engine_.poll();
  if (!engine_.has_completed()) return progressed;
  publish_completions();
  return true;
}

void ProgressScheduler::enqueue_operation(Operation& operation) {
  {
    const std::lock_guard lock(mutex_);
    inbox_.push(operation);
    has_inbox_ = true;
  }
  if (is_driver_asleep_) transport_->wake();
}

void ProgressScheduler::start_inbox_operations() {
  OperationQueue operations;
  {
    const std::lock_guard lock(mutex_);
    std::swap(operations, inbox_);
    has_inbox_ = false;
  }
  while (!operations.empty()) engine_.start(operations.pop());
}

void ProgressScheduler::publish_completions() {
  while (engine_.has_completed()) {
    Operation& operation = engine_.pop_completed();
    if (!operation.self) {
      operation.is_done = true;  // Its caller may now return and destroy it.
      continue;
    }
    const std::lock_guard lock(mutex_);
    operation.is_done = true;
    if (operation.callbacks.empty()) {
      completed_.push_back(std::move(operation.self));
    } else {
      callback_pool_.push(std::move(operation.self));
      has_new_callback_ = true;
    }
  }
  if (waiter_count_ != 0) notify_waiters();
}

void ProgressScheduler::notify_waiters() {
  const std::lock_guard lock(mutex_);
  waiter_condition_.notify_all();
}

void ProgressScheduler::release_driver() {
  std::shared_ptr<Operation> single_completed;  // Lets completed_ keep its capacity.
  std::vector<std::shared_ptr<Operation>> completed;
  if (completed_.size() == 1) {
    single_completed = std::move(completed_[0]);
    completed_.clear();
  } else if (!completed_.empty()) {
    completed.swap(completed_);
  }
  const bool has_new_callback = std::exchange(has_new_callback_, false);
  const bool has_urgent_work = engine_.is_busy() && (polls_receives_ || engine_.is_urgent());
  has_urgent_work_.store(has_urgent_work, std::memory_order_relaxed);  // The next store publishes.
  has_driver_ = false;
  if (waiter_count_ != 0) notify_waiters();
  if (has_new_callback) callback_pool_.wake_worker();
}

void ProgressScheduler::run_worker() {
  Backoff backoff = make_backoff(worker_backoff);
  for (bool has_more_work = false;;) {
    const auto wakeup = callback_pool_.run_callbacks(std::exchange(has_more_work, false));
    if (wakeup == CallbackPool::Wakeup::stop) return;
    const bool is_tick = wakeup == CallbackPool::Wakeup::tick;
    if (is_tick) are_timers_due_ = true;
    if (waiter_count_ != 0 || !try_become_driver()) continue;
    if (!is_tick && has_inbox_) backoff.reset();
    if (is_tick) process_timers(Millis(0));
    poll_inbox();
    // A receive that no caller awaits may be pending for the whole job, and delays nothing.
    const bool is_waiting = engine_.has_collectives();
    const auto idle_duration = drive_until(backoff, Instant::max(), [&] {
      return !engine_.is_busy() || waiter_count_ != 0 || has_new_callback_ || !completed_.empty();
    });
    if (is_waiting) wait_duration_ += idle_duration;
    has_new_callback_ = false;  // This thread runs it, so no other worker needs to wake.
    release_driver();
    has_more_work = needs_driver();
  }
}

void ProgressScheduler::stop() {
  callback_pool_.stop();
  execute([&](ProgressEngine& engine) {
    engine.get_recorder().flush();
    transport_->shut_down();
  });
}

}  // namespace unisono
