// Runs blocking calls in order on a background thread, so that the event loop never makes them.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "base/bytes.hpp"
#include "os/process/process_supervisor.hpp"
#include "os/thread.hpp"

namespace unisono::cli {

class TaskQueue {
 public:
  /// Wakes `event_loop` when the queue drains or stops being full.
  explicit TaskQueue(os::ProcessSupervisor& event_loop) : state_(std::make_shared<State>()) {
    state_->event_loop = &event_loop;
    os::start_thread([state = state_] { state->run_tasks(); }).detach();
  }
  TaskQueue(const TaskQueue&) = delete;
  TaskQueue& operator=(const TaskQueue&) = delete;
  /// Discards the pending tasks. A running task may be blocked, so its thread is not joined.
  ~TaskQueue() {
    const std::lock_guard lock(state_->mutex);
    state_->event_loop = nullptr;
    state_->changed.notify_one();
  }

  /// `task` must own all that it uses. `byte_count` is the size of the data that it holds.
  void post_task(std::function<void()> task, std::size_t byte_count = 0) {
    const std::lock_guard lock(state_->mutex);
    state_->tasks.push_back({std::move(task), byte_count + task_overhead_bytes});
    state_->pending_bytes += state_->tasks.back().byte_count;
    state_->changed.notify_one();
  }
  [[nodiscard]] std::size_t get_task_count() const {
    const std::lock_guard lock(state_->mutex);
    return state_->tasks.size();
  }
  /// Whether producers should pause. post_task() accepts tasks regardless.
  [[nodiscard]] bool is_full() const {
    const std::lock_guard lock(state_->mutex);
    return state_->pending_bytes >= capacity_bytes;
  }
  /// The message of the first task that threw. All later tasks are discarded.
  [[nodiscard]] std::optional<std::string> get_error() const {
    const std::lock_guard lock(state_->mutex);
    return state_->error;
  }

 private:
  static constexpr std::size_t capacity_bytes = 1 * MiB;
  static constexpr std::size_t task_overhead_bytes = 128;

  struct State {
    struct Task {
      std::function<void()> function;
      std::size_t byte_count;
    };

    void run_tasks() {
      std::unique_lock lock(mutex);
      while (true) {
        changed.wait(lock, [&] { return event_loop == nullptr || !tasks.empty(); });
        if (event_loop == nullptr) return;
        if (!error) {
          const auto function = std::move(tasks.front().function);
          lock.unlock();
          std::optional<std::string> message;
          try {
            function();
          } catch (const std::exception& exception) {
            message = exception.what();
          }
          lock.lock();
          error = message;
        }
        const bool was_full = pending_bytes >= capacity_bytes;
        pending_bytes -= tasks.front().byte_count;
        tasks.pop_front();
        if (event_loop != nullptr && (was_full || tasks.empty())) event_loop->wake();
      }
    }

    std::mutex mutex;
    std::condition_variable changed;
    os::ProcessSupervisor* event_loop = nullptr;  // Null once the TaskQueue is destroyed.
    std::deque<Task> tasks;                       // The running task stays at the front.
    std::size_t pending_bytes = 0;
    std::optional<std::string> error;
  };

  std::shared_ptr<State> state_;
};

}  // namespace unisono::cli
