#include "kernels/thread_pool.hpp"

#include <algorithm>

#include "os/backoff.hpp"
#include "os/thread.hpp"

namespace unisono {
namespace {

// Four cores saturate the memory bandwidth available to one rank.
constexpr int max_workers = 3;
// Dispatching a smaller part to a worker takes as long as processing it.
constexpr std::size_t min_part_bytes = 32 * KiB;
// Long enough to bridge the gap between two chunks.
constexpr Backoff::Limits worker_backoff_limits{std::chrono::microseconds(10),
                                                std::chrono::microseconds(100)};

}  // namespace

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  work_available_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::set_idle_core_count(int idle_cores) {
  worker_count_ = static_cast<std::size_t>(std::clamp(idle_cores, 0, max_workers));
}

void ThreadPool::run(std::size_t size, const void* context, Function function) {
  if (size < 2 * min_part_bytes) return function(context, 0, size);
  while (threads_.size() < worker_count_)
    threads_.push_back(os::start_thread([this] { run_worker(); }));
  function_ = function;
  context_ = context;
  total_bytes_ = size;
  part_bytes_ = std::max(min_part_bytes, round_up(divide_up(size, worker_count_ + 1), 4 * KiB));
  const std::size_t part_count = divide_up(size, part_bytes_);
  unfinished_parts_.store(part_count, std::memory_order_relaxed);
  // Sequentially consistent: a worker about to sleep sees this store, or its increment is seen.
  unclaimed_parts_ = part_count;
  if (sleeping_workers_ != 0) {
    const std::lock_guard lock(mutex_);
    work_available_.notify_all();
  }
  while (run_next_part()) {
  }
  Backoff backoff(worker_backoff_limits);
  while (unfinished_parts_.load(std::memory_order_acquire) != 0) {  // Pairs with run_next_part().
    if (!backoff.pause()) os::yield_thread();
  }
}

bool ThreadPool::run_next_part() {
  std::size_t remaining = unclaimed_parts_.load(std::memory_order_relaxed);
  while (remaining != 0 && !unclaimed_parts_.compare_exchange_weak(remaining, remaining - 1)) {
  }
  if (remaining == 0) return false;
  const std::size_t offset = (remaining - 1) * part_bytes_;
  function_(context_, offset, std::min(part_bytes_, total_bytes_ - offset));
  unfinished_parts_.fetch_sub(1, std::memory_order_release);
  return true;
}

void ThreadPool::run_worker() {
  Backoff backoff(worker_backoff_limits);
  while (true) {
    if (run_next_part()) {
      backoff.reset();
    } else if (!backoff.pause()) {
      std::unique_lock lock(mutex_);
      if (is_stopping_) return;
      ++sleeping_workers_;
      if (unclaimed_parts_ == 0) work_available_.wait(lock);
      --sleeping_workers_;
      backoff.reset();
    }
  }
}

}  // namespace unisono
