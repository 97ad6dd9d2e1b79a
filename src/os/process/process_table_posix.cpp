#include <unistd.h>

#ifdef __APPLE__
#include <libproc.h>
#include <sys/proc.h>
#include <sys/sysctl.h>

#include <array>
#else
#include <sys/prctl.h>

#include <filesystem>
#endif

#include "base/text.hpp"
#include "os/process/process_table.hpp"
#include "os/system.hpp"

namespace unisono::os {

#ifdef __APPLE__
std::vector<ProcessInfo> list_processes() {
  std::vector<pid_t> pids(100'000);  // PID_MAX is 99,999.
  const int count = proc_listallpids(pids.data(), static_cast<int>(pids.size() * sizeof(pid_t)));
  pids.resize(count > 0 ? static_cast<std::size_t>(count) : 0);
  std::vector<ProcessInfo> processes;
  for (const pid_t pid : pids) {
    proc_bsdinfo info{};
    if (proc_pidinfo(pid, PROC_PIDTBSDINFO, 0, &info, sizeof info) > 0 && info.pbi_status != SZOMB)
      processes.push_back({pid, static_cast<int>(info.pbi_ppid), static_cast<int>(info.pbi_pgid)});
  }
  return processes;
}

bool environment_contains(int pid, const std::string& text) {
  std::array<int, 3> name{CTL_KERN, KERN_PROCARGS2, pid};
  std::size_t size = 0;
  if (sysctl(name.data(), 3, nullptr, &size, nullptr, 0) != 0) return false;
  std::string block(size, '\0');
  return sysctl(name.data(), 3, block.data(), &size, nullptr, 0) == 0 && block.contains(text);
}

bool set_subreaper(bool /*enabled*/) { return false; }
#else
std::vector<ProcessInfo> list_processes() {
  std::vector<ProcessInfo> processes;
  std::error_code error;
  // In a /proc of another PID namespace, the numbers denote other processes.
  if (std::filesystem::read_symlink("/proc/self", error) != std::to_string(getpid())) return {};
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end;
       entry.increment(error)) {
    const auto pid = parse_integer(entry->path().filename().string());
    if (!pid) continue;
    // After the command name: state, parent and group, and at index 17 the thread count.
    const std::string stat = read_system_file(entry->path() / "stat");
    const auto fields = split(std::string_view(stat).substr(stat.rfind(')') + 1), " ");
    if (fields.size() < 18 || (fields[0] == "Z" && fields[17] == "1")) continue;
    processes.push_back({static_cast<int>(*pid),
                         static_cast<int>(parse_integer(fields[1]).value_or(0)),
                         static_cast<int>(parse_integer(fields[2]).value_or(0))});
  }
  return processes;
}

bool environment_contains(int pid, const std::string& text) {
  return read_system_file(format_text("/proc/{}/environ", pid)).contains(text);
}

bool set_subreaper(bool enabled) { return prctl(PR_SET_CHILD_SUBREAPER, enabled ? 1UL : 0UL) == 0; }
#endif

}  // namespace unisono::os
