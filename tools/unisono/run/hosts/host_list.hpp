// Parses --hosts, and the host files of Open MPI, MPICH, DeepSpeed and PBS.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace unisono::cli {

struct Host {
  std::string name;
  std::string user = {};  // Empty or 0 for ssh's default.
  int port = 0;
  /// Unset if the host is listed once, with no count.
  std::optional<int> slot_count = std::nullopt;
};

// Both return at least one host. The slots of a host's entries add up, in order of first mention.
std::vector<Host> parse_host_list(std::string_view text);
std::vector<Host> read_host_file(const std::string& path);

}  // namespace unisono::cli
