// The CPU time that Linux control groups allow this process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace unisono::os {

struct CpuQuota {
  /// The inode of the cgroup's directory. Unlike the path, it is the same in every namespace.
  std::uint64_t cgroup_id;
  std::int64_t millicores;
};

/// The quotas of this process's cgroup and of its visible ancestors, for cgroup v1 and v2. Empty on
/// other systems. `root` is the directory that contains proc/ and sys/.
std::vector<CpuQuota> read_cpu_quotas(const std::filesystem::path& root = "/");

}  // namespace unisono::os
