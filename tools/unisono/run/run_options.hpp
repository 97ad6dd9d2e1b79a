// The command line of `unisono run`.
#pragma once

#include "commands.hpp"
#include "run/job.hpp"

namespace unisono::cli {

/// The options with which one command starts the launchers of several hosts.
struct HostOptions {
  [[nodiscard]] bool is_enabled() const { return list || file; }

  std::optional<std::string> list;
  std::optional<std::string> file;
  std::string ssh_command = "ssh";
  std::string remote_program;
};

struct RunOptions {
  /// Examines neither files nor devices, so the result is valid for any host.
  static RunOptions parse(ArgumentList arguments);

  /// The values of --env, by name.
  [[nodiscard]] os::Environment resolve_variables() const;
  /// Returns `spec`, completed for this host. Throws if the script or a device is missing.
  [[nodiscard]] JobSpec resolve_job() const;

  enum class ProgramKind : std::uint8_t { unspecified, module, script, executable };

  JobSpec spec;
  HostOptions hosts;
  std::vector<std::string> program;
  ProgramKind program_kind = ProgramKind::unspecified;
  std::optional<std::string> rank_count;
  std::string rank_count_source;
  std::vector<std::string> variable_entries;
  std::vector<std::string> signal_names;
  std::string numa_binding;
  std::optional<bool> prints_summary;
  bool no_replace = false;
  bool shares_gpus = false;
  bool has_virtual_local_ranks = false;
};

}  // namespace unisono::cli
