// Tracks and terminates child processes and their descendants. Implemented once per system.
#pragma once

#include <uv.h>

#include <functional>
#include <optional>
#include <set>

#include "os/process/process_table.hpp"
#include "os/system.hpp"

namespace unisono::os {

class ProcessTree {
 public:
  /// On POSIX, a reaper process calls `cleanup` after this object's destruction or process exit.
  explicit ProcessTree(const std::function<void()>& cleanup);
  ProcessTree(const ProcessTree&) = delete;
  ProcessTree& operator=(const ProcessTree&) = delete;
  /// Kills all remaining descendants.
  ~ProcessTree();

  static const unsigned spawn_flags;
  static std::vector<int> get_stop_signals();
  /// SIGTSTP, or nullopt on Windows.
  static const std::optional<int> suspend_signal;

  /// An environment entry for the children, by which their descendants can be recognized.
  [[nodiscard]] const std::string& get_marker() const { return marker_; }
  void adopt(uv_process_t& child);
  /// If `has_failed`, sends SIGTERM to the rest of the child's process group.
  void handle_exit(uv_process_t& child, bool has_failed);
  /// Collects the exit statuses of reparented orphans, which libuv does not track.
  void reap_orphans();
  [[nodiscard]] bool has_descendants() const;
  void request_stop(std::optional<int> signal);
  void kill();
  /// Suspends the children and this process, and resumes them when it is resumed.
  void suspend();

 private:
  [[noreturn]] void run_reaper(int pipe, const std::function<void()>& cleanup);
  [[nodiscard]] std::vector<ProcessInfo> find_descendants() const;

  std::string marker_ = "_UNISONO_JOB_" + generate_random_hex(32) + "=1";
  std::set<int> group_ids_;       // POSIX: the children's process groups.
  std::set<int> unrelated_pids_;  // POSIX: children that were not passed to adopt().
  [[maybe_unused]] bool is_subreaper_ = false;
  [[maybe_unused]] int reaper_pipe_ = -1;
  [[maybe_unused]] void* job_ = nullptr;  // Windows.
};

}  // namespace unisono::os
