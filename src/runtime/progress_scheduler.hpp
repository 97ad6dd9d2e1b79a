// Decides which thread advances a rank's operations, and how that thread waits.
//
// One thread at a time is the driver, and only it accesses the ProgressEngine and the transport. A
// waiting caller drives, so a blocking call involves no other thread. A worker of the CallbackPool
// drives while operations are pending and no caller waits, and otherwise once per tick, so that a
// rank that is computing still replies to its peers.
#pragma once

#include <atomic>
#include <optional>

#include "os/backoff.hpp"
#include "os/fork.hpp"
#include "runtime/callback_pool.hpp"
#include "runtime/progress_engine.hpp"

namespace unisono {

class ProgressScheduler : public std::enable_shared_from_this<ProgressScheduler> {
 public:
  struct Config {
    /// 0 if ranks outnumber cores, where spinning would starve the awaited rank.
    int cores_per_rank = 1;
    std::function<void()> check_interrupt = nullptr;

    [[nodiscard]] bool is_oversubscribed() const { return cores_per_rank == 0; }
  };

  static std::shared_ptr<ProgressScheduler> create(std::unique_ptr<Transport> transport,
                                                   Config config);

  /// Returns when the operation is done, and throws its error.
  void run(Operation& operation);
  /// Like run(), for two operations that must progress concurrently.
  void run_together(Operation& first, Operation& second);
  void start(const std::shared_ptr<Operation>& operation);
  /// Waits until a started operation, or one of `alternatives`, is done. Returns whether
  /// `operation` is done.
  bool wait(Operation& operation, Instant deadline, std::span<Operation* const> alternatives = {});
  /// Returns whether it is done. If not, it will complete even if no thread waits.
  bool test_operation(const Operation& operation);
  void add_callback(Operation& operation, std::function<void(std::exception_ptr)> callback);

  /// Aborts the operation's group unless the operation has completed, and waits until it has.
  void cancel(Operation& operation, std::string_view reason);

  /// Runs `action` on the driver thread, and waits until it returns.
  void execute(const std::function<void(ProgressEngine&)>& action);

  /// The total time for which a blocked caller or a pending collective could make no progress.
  /// Waits that end before Backoff first reads the clock are omitted. Call it within execute().
  [[nodiscard]] Clock::duration get_wait_duration() const { return wait_duration_; }

  /// Call after all communicators are closed. Runs queued callbacks, and stops workers and links.
  void stop();

  [[nodiscard]] bool is_forked() const { return fork_.is_forked(); }
  /// Throws in a forked child.
  void throw_if_forked() const;

 private:
  struct WaitOptions {
    Instant deadline = Instant::max();
    bool is_driver = false;  // Whether this thread is already the driver.
    bool is_interruptible = true;
    std::span<Operation* const> alternatives = {};  // The wait also ends when one of them is done.
  };

  ProgressScheduler(std::unique_ptr<Transport> transport, Config config);

  bool try_become_driver() { return !has_driver_.exchange(true); }
  void release_driver();
  void enqueue_operation(Operation& operation);
  void poll_inbox() {
    if (has_inbox_) start_inbox_operations();
  }
  void start_inbox_operations();
  bool poll();
  void publish_completions();
  void process_timers(Millis timeout);
  template <class Predicate>
  Clock::duration drive_until(Backoff& backoff, Instant deadline, Predicate is_done) noexcept;
  [[nodiscard]] std::optional<Backoff::Limits> get_inline_backoff(const Operation& operation) const;
  /// For the driver. Among oversubscribed ranks a long yield is normal, and runs the awaited rank.
  Backoff make_backoff(Backoff::Limits limits) {
    return Backoff(limits, config_.is_oversubscribed() ? nullptr : &yield_monitor_);
  }
  void wait_until_done(Operation& operation, WaitOptions options);
  void wait_or_abort(std::span<Operation* const> operations, bool is_driver);
  void notify_waiters();
  [[nodiscard]] bool needs_driver() const { return has_urgent_work_ || has_inbox_; }
  void wake_worker_if_needed() {  // Called by a thread that stops driving.
    if (!has_driver_ && needs_driver()) callback_pool_.wake_worker();
  }
  void run_worker();

  const std::unique_ptr<Transport> transport_;
  const Config config_;
  const os::ForkGuard fork_;

  // These flags are sequentially consistent. A thread sets one and then reads another, while a
  // second does the reverse, and at least one of them must see the other.
  std::atomic<bool> has_driver_{false};
  std::atomic<bool> has_urgent_work_{false};  // Written by the last driver.
  std::atomic<bool> polls_receives_{false};   // The program tests receives or adds callbacks.
  std::atomic<bool> has_inbox_{false};
  std::atomic<bool> is_driver_asleep_{false};
  std::atomic<int> waiter_count_{0};  // Callers blocked on waiter_condition_.
  std::atomic<bool> are_timers_due_{false};

  // Accessed only by the driver.
  ProgressEngine engine_;
  Instant next_check_at_;
  Clock::duration wait_duration_{};
  YieldMonitor yield_monitor_;
  // Destroying an operation can run user code, so that is deferred to release_driver().
  std::vector<std::shared_ptr<Operation>> completed_;
  bool has_new_callback_ = false;

  std::mutex mutex_;  // Guards inbox_, and the callbacks of pending operations.
  std::condition_variable waiter_condition_;
  OperationQueue inbox_;
  CallbackPool callback_pool_;  // Its lock may be taken while mutex_ is held, but not the reverse.
};

}  // namespace unisono
