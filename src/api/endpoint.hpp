// The links, memory and threads that all groups of a rank share.
#pragma once

#include <atomic>
#include <functional>

#include "config/settings.hpp"
#include "diagnostics/job_registry.hpp"
#include "runtime/progress_scheduler.hpp"
#include "transport/buffer_exporter.hpp"
#include "unisono/store.hpp"

namespace unisono {

struct Endpoint {
  /// Bootstraps through `store`, and returns once the initial links are connected. `check_peers` is
  /// called while it waits, and may throw. Unlike `options.check_interrupt`, it is not retained.
  static std::shared_ptr<Endpoint> create(Store& store, int rank, int size, const Options& options,
                                          const Settings& settings,
                                          const std::function<void()>& check_peers = nullptr);
  /// Call after all groups are closed. Stops the engine, and reports to the launcher.
  void close();

  std::shared_ptr<ProgressScheduler> scheduler;
  Options options;
  std::unique_ptr<JobRegistry> registry;
  /// Null unless it shares memory with another rank.
  std::shared_ptr<ExportableHeap> heap;
  /// Random, and the same on all ranks.
  std::uint64_t id = 0;
  /// See ConnectionPlan::hosts.
  std::vector<int> hosts{0};
  std::function<void(int peer)> on_root_cause;
  std::function<void()> on_close;
  /// The last group to close stops the engine.
  std::atomic<int> open_group_count{0};
};

}  // namespace unisono
