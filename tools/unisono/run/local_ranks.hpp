// The processes of this node's ranks in the current attempt, by rank.
#pragma once

#include <ranges>

#include "base/text.hpp"
#include "os/process/process_supervisor.hpp"
#include "os/system.hpp"

namespace unisono::cli {

struct LocalRanks {
  /// In order of exit. ProcessSupervisor::wait() invalidates the view.
  [[nodiscard]] auto get_exited_ranks() const {
    return std::span(supervisor.get_exited_indices()).subspan(first_child) |
           std::views::transform([this](std::size_t child) {
             return first_rank + static_cast<int>(child - first_child);
           });
  }
  [[nodiscard]] int get_running_count() const {
    return spawned_count - static_cast<int>(get_exited_ranks().size());
  }
  /// nullopt while `rank` runs, or if it is on another node.
  [[nodiscard]] std::optional<os::Exit> get_exit(int rank) const {
    if (rank < first_rank || rank >= first_rank + spawned_count) return std::nullopt;
    return supervisor.get_exit(first_child + (rank - first_rank));
  }
  [[nodiscard]] std::optional<int> find_first_failure() const {
    for (const int rank : get_exited_ranks()) {
      if (get_exit(rank)->has_failed()) return rank;
    }
    return std::nullopt;
  }
  [[nodiscard]] std::string describe_rank(int rank) const {
    const int pid = supervisor.get_process_id(first_child + (rank - first_rank));
    return format_text("rank {} (pid {} on {})", rank, pid, os::get_host_name());
  }

  const os::ProcessSupervisor& supervisor;
  int first_rank;
  std::size_t first_child = 0;  // Children with lower indices belong to earlier attempts.
  int spawned_count = 0;
};

}  // namespace unisono::cli
