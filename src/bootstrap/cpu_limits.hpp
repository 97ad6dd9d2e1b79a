// How the ranks of a host share its processors.
#pragma once

#include <algorithm>
#include <set>
#include <vector>

#include "os/cpu_quota.hpp"

namespace unisono {

struct CpuLimits {
  std::vector<int> cores;  // The affinity mask.
  std::vector<os::CpuQuota> quotas;
};

/// The whole cores available to the rank with `local` limits, or 0 if it is oversubscribed.
/// `host_ranks` has the limits of all ranks on its host, including that one.
inline int get_cores_per_rank(const CpuLimits& local, const std::vector<CpuLimits>& host_ranks) {
  // Launchers may bind each rank to a separate core, so take the union of the masks.
  std::set<int> cores;
  for (const CpuLimits& rank : host_ranks) cores.insert(rank.cores.begin(), rank.cores.end());
  std::int64_t core_count =
      std::min(std::ssize(cores) / std::ssize(host_ranks), std::ssize(local.cores));
  for (const os::CpuQuota& quota : local.quotas) {
    const auto rank_count = std::ranges::count_if(host_ranks, [&](const CpuLimits& rank) {
      return std::ranges::contains(rank.quotas, quota.cgroup_id, &os::CpuQuota::cgroup_id);
    });
    core_count = std::min<std::int64_t>(core_count, quota.millicores / 1000 / rank_count);
  }
  return static_cast<int>(core_count);
}

}  // namespace unisono
