// Worker threads that parallelize the copies and reductions of a large call on idle cores.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "base/bytes.hpp"

namespace unisono {

class ThreadPool {
 public:
  /// A smaller buffer is probably in the calling core's cache, where it should stay.
  static constexpr std::size_t min_call_bytes = 4 * MiB;

  ~ThreadPool();

  /// The workers start on first use.
  void set_idle_core_count(int idle_cores);
  [[nodiscard]] bool has_workers() const { return worker_count_ != 0; }

  /// Calls `work(offset, size)` on parts that cover `size` bytes, and returns when all are done.
  /// The caller runs any unclaimed parts, so it never waits for a worker to wake.
  template <class Work>
  void parallel_for(std::size_t size, const Work& work) {
    run(size, &work, [](const void* context, std::size_t offset, std::size_t part_bytes) {
      (*static_cast<const Work*>(context))(offset, part_bytes);
    });
  }

 private:
  using Function = void (*)(const void* context, std::size_t offset, std::size_t size);

  void run(std::size_t size, const void* context, Function function);
  bool run_next_part();
  void run_worker();

  std::size_t worker_count_ = 0;
  std::vector<std::thread> threads_;

  // The current job. Immutable from the store to `unclaimed_parts_` until all parts finish.
  Function function_ = nullptr;
  const void* context_ = nullptr;
  std::size_t total_bytes_ = 0;
  std::size_t part_bytes_ = 0;
  std::atomic<std::size_t> unclaimed_parts_{0};
  std::atomic<std::size_t> unfinished_parts_{0};

  std::mutex mutex_;
  std::condition_variable work_available_;
  std::atomic<int> sleeping_workers_{0};
  bool is_stopping_ = false;
};

}  // namespace unisono
