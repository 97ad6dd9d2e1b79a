// The worker threads of a rank. They run completion callbacks, with no lock held, and between
// callbacks return to the ProgressScheduler to drive pending operations.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "protocol/operation.hpp"

namespace unisono {

class CallbackPool {
 public:
  enum class Wakeup : std::uint8_t { requested, tick, stop };

  /// Both run with the pool's lock held. The new thread must call run_callbacks() until `stop`.
  CallbackPool(std::function<std::thread()> start_worker, std::function<bool()> needs_driver)
      : start_worker_(std::move(start_worker)), needs_driver_(std::move(needs_driver)) {}

  /// Queues the callbacks of a completed operation. Does not wake a worker.
  void push(std::shared_ptr<Operation> operation) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(operation));
  }

  void wake_worker() {
    const std::lock_guard lock(mutex_);
    wake_worker_locked();
  }

  /// Runs callbacks until this worker should drive or exit. `skips_wait` requests the next wakeup.
  Wakeup run_callbacks(bool skips_wait) {
    std::unique_lock lock(mutex_);
    has_wakeup_ |= skips_wait;
    while (!is_stopping_ || !queue_.empty()) {
      if (may_run_callback()) {
        run_next_callback(lock);
        continue;
      }
      const bool is_requested = condition_.wait_for(
          lock, tick_interval, [&] { return std::exchange(has_wakeup_, false) || is_stopping_; });
      if (!may_run_callback()) return is_requested ? Wakeup::requested : Wakeup::tick;
    }
    --idle_count_;
    return Wakeup::stop;
  }

  /// Joins the workers, which first run the queued callbacks.
  void stop() {
    std::unique_lock lock(mutex_);
    is_stopping_ = true;
    auto threads = std::move(threads_);
    condition_.notify_all();
    lock.unlock();
    // This thread is a worker if a callback closed the last group.
    for (std::thread& thread : threads)
      thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
  }

 private:
  // Beyond this count, another worker starts only if no callback has started for one tick.
  static constexpr std::size_t soft_max_workers = 4;

  void wake_worker_locked() {
    has_wakeup_ = true;
    if (idle_count_ != 0) return condition_.notify_one();
    if (is_stopping_) return;
    threads_.push_back(start_worker_());
    ++idle_count_;
  }

  // A callback may wait for another operation's callback, so one worker always stays idle.
  [[nodiscard]] bool may_run_callback() const {
    return !queue_.empty() && (idle_count_ > 1 || threads_.size() < soft_max_workers ||
                               is_stopping_ || Clock::now() - last_callback_at_ > tick_interval);
  }

  void run_next_callback(std::unique_lock<std::mutex>& lock) {
    auto operation = std::move(queue_.front());
    queue_.pop_front();
    last_callback_at_ = Clock::now();
    if (--idle_count_ == 0 || !queue_.empty() || needs_driver_()) wake_worker_locked();
    lock.unlock();
    for (const auto& callback : std::exchange(operation->callbacks, {})) callback(operation->error);
    operation.reset();
    lock.lock();
    ++idle_count_;
  }

  const std::function<std::thread()> start_worker_;
  const std::function<bool()> needs_driver_;
  std::mutex mutex_;  // Guards all below.
  std::condition_variable condition_;
  std::deque<std::shared_ptr<Operation>> queue_;
  Instant last_callback_at_;
  std::vector<std::thread> threads_;
  int idle_count_ = 0;  // Workers that are not in a callback.
  bool has_wakeup_ = false;
  bool is_stopping_ = false;
};

}  // namespace unisono
