// Lists the processes of a POSIX system.
#pragma once

#include <string>
#include <vector>

namespace unisono::os {

struct ProcessInfo {
  int pid = 0;
  int parent_pid = 0;
  int group_id = 0;
};

/// Omits zombies. Empty if the process table is not readable.
std::vector<ProcessInfo> list_processes();
/// Whether process `pid` was started with `text` in its environment.
bool environment_contains(int pid, const std::string& text);
/// Makes this process the parent of its orphaned descendants. Returns false if unsupported.
bool set_subreaper(bool enabled);

}  // namespace unisono::os
