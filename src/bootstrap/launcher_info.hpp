// Detection of the launcher from its environment variables.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "config/settings.hpp"
#include "os/network.hpp"

namespace unisono {

struct LauncherInfo {
  /// The launchers that need special handling. `environment` is RANK and WORLD_SIZE, or similar.
  enum class Kind : std::uint8_t { none, environment, unisono_run, torchrun, slurm, other };

  /// Launchers nest and variables are inherited, so the most likely innermost launcher is tried
  /// first and supplies all ranks and sizes. Only `master` may come from an outer launcher. Unless
  /// `is_size_known`, throws if a variable implies other ranks but the rank or size is missing.
  static LauncherInfo detect(const Variables& variables = {}, bool is_size_known = false);

  Kind kind = Kind::none;
  std::string launcher = "none";  // For display only.
  std::string reason = "no launcher's variables are set";
  int rank = 0;
  int size = 1;
  std::optional<int> local_rank = std::nullopt;
  /// Whether all ranks are known to be on this host.
  bool is_single_host = false;
  /// Distinguishes concurrent jobs. Empty if the launcher provides no identifier.
  std::string job_id = {};
  /// The address of rank 0's store. An unknown host is empty, and an unknown port is 0.
  os::Address master = {};
  /// Identifies the job on a fixed port. Empty unless `rank` and `size` are those of that job.
  std::string world_id = {};
  /// Logged if the world size defaults to 1 although a variable suggests a launcher.
  std::string warning = {};
  /// Appended to timeout messages if `size` may exceed the number of processes.
  std::string timeout_hint = {};
};

}  // namespace unisono
