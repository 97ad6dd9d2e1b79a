// How the coordinator starts the agent of a host: directly on this host, and otherwise through ssh.
#pragma once

#include "run/hosts/host_list.hpp"
#include "run/run_options.hpp"

namespace unisono::cli {

struct AgentCommand {
  Host host;
  bool is_remote = true;
  std::vector<std::string> arguments = {};
  /// The paths at which the remote shell looks for the tool. It reads them from stdin, one on each
  /// line, up to an empty line.
  std::vector<std::string> program_candidates = {};
};

/// The exit status of the remote shell if it finds none of the `program_candidates`.
inline constexpr int program_missing_status = 127;

std::vector<AgentCommand> make_agent_commands(const std::vector<Host>& hosts,
                                              const RunOptions& options);

/// `path`, and then its form relative to the home directory if it is inside that directory.
std::vector<std::string> list_remote_paths(const std::filesystem::path& path);

}  // namespace unisono::cli
