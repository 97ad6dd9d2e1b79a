// Each child leads a session of its own, so one signal reaches its whole process group. Descendants
// that leave the group are found in the process table: by their parent, which for orphans on Linux
// is this process, or else by a marker in their environment. macOS has no parent-death signal, so
// on both systems a reaper process waits for EOF on a pipe from this process, then kills them all.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <map>

#include "base/poll_until.hpp"
#include "os/process/process_tree.hpp"

namespace unisono::os {
namespace {

void notify_reaper(int pipe, int group_id) {
  while (write(pipe, &group_id, sizeof group_id) < 0 && errno == EINTR) {
  }
}

}  // namespace

const unsigned ProcessTree::spawn_flags = UV_PROCESS_DETACHED;
const std::optional<int> ProcessTree::suspend_signal = SIGTSTP;

// SIGHUP stays ignored under nohup.
std::vector<int> ProcessTree::get_stop_signals() {
  std::vector<int> signals{SIGINT, SIGTERM, SIGQUIT};
  struct sigaction sighup_action{};
  sigaction(SIGHUP, nullptr, &sighup_action);
  if (sighup_action.sa_handler != SIG_IGN) signals.push_back(SIGHUP);
  return signals;
}

ProcessTree::ProcessTree(const std::function<void()>& cleanup) {
  (void)std::signal(SIGPIPE, SIG_IGN);  // libuv restores the default in the children.
  std::array<int, 2> descriptors{};
  if (pipe(descriptors.data()) != 0) check_status(get_last_error(), "create a pipe");
  const pid_t reaper_pid = fork();
  if (reaper_pid < 0) check_status(get_last_error(), "start a process");
  if (reaper_pid == 0) {
    close(descriptors[1]);
    run_reaper(descriptors[0], cleanup);
  }
  close(descriptors[0]);
  reaper_pipe_ = descriptors[1];
  fcntl(reaper_pipe_, F_SETFD, FD_CLOEXEC);
  // A shell that ran this program with exec may have left children, such as a `tee`.
  for (const ProcessInfo& process : list_processes()) {
    if (process.parent_pid == getpid()) unrelated_pids_.insert(process.pid);
  }
  is_subreaper_ = set_subreaper(true);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the format strings are checked at compile time.
ProcessTree::~ProcessTree() {
  kill();
  set_subreaper(false);
  close(reaper_pipe_);
}

// Reads process group IDs from `pipe`: positive to add a group, negative to remove it.
void ProcessTree::run_reaper(int pipe, const std::function<void()>& cleanup) {
  setsid();
  for (const int signal : get_stop_signals()) (void)std::signal(signal, SIG_IGN);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) close(stream);
  int group_id = 0;
  while (true) {
    const auto count = read(pipe, &group_id, sizeof group_id);
    if (count < 0 && errno == EINTR) continue;
    if (count != sizeof group_id) break;
    if (group_id > 0) {
      group_ids_.insert(group_id);
    } else {
      group_ids_.erase(-group_id);
    }
  }
  try {
    // A descendant can fork between the listing and the signal.
    poll_until(deadline_after(Millis(5000)), Millis(10), [&] {
      kill();
      return !has_descendants();
    });
    if (cleanup) cleanup();
  } catch (const std::exception&) {
    // This process has no stream to report to, and must not unwind into its parent's code.
  }
  _exit(0);
}

std::vector<ProcessInfo> ProcessTree::find_descendants() const {
  std::vector<ProcessInfo> descendants;
  std::multimap<int, ProcessInfo> others_by_parent;
  for (const ProcessInfo& process : list_processes()) {
    // No descendant of a child can be in this process's session.
    const bool is_descendant =
        group_ids_.contains(process.group_id) ||
        (is_subreaper_ ? process.parent_pid == getpid() && getsid(process.pid) != getsid(0) &&
                             !unrelated_pids_.contains(process.pid)
                       : environment_contains(process.pid, marker_));
    if (is_descendant) {
      descendants.push_back(process);
    } else {
      others_by_parent.emplace(process.parent_pid, process);
    }
  }
  for (std::size_t i = 0; i < descendants.size(); ++i) {
    while (const auto child = others_by_parent.extract(descendants[i].pid))
      descendants.push_back(child.mapped());
  }
  return descendants;
}

bool ProcessTree::has_descendants() const { return !find_descendants().empty(); }

// WNOWAIT leaves a direct child's status for libuv, whose SIGCHLD handler interrupts the next wait.
void ProcessTree::reap_orphans() {
  while (is_subreaper_) {
    siginfo_t info{};
    waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT);
    if (info.si_pid == 0 || group_ids_.contains(info.si_pid)) return;
    waitpid(info.si_pid, nullptr, WNOHANG);
    unrelated_pids_.erase(info.si_pid);
  }
}

void ProcessTree::adopt(uv_process_t& child) {
  group_ids_.insert(child.pid);
  notify_reaper(reaper_pipe_, child.pid);
}

// Signals the group immediately, since its ID can be reused as soon as it is empty. SIGTERM, not
// SIGKILL, lets helper processes clean up after the child.
void ProcessTree::handle_exit(uv_process_t& child, bool has_failed) {
  if (has_failed) ::kill(-child.pid, SIGTERM);
  group_ids_.erase(child.pid);
  notify_reaper(reaper_pipe_, -child.pid);
}

// While a child runs, it is left to stop the descendants that it has moved to other groups.
void ProcessTree::request_stop(std::optional<int> signal) {
  const int signal_number = signal.value_or(SIGTERM);
  if (group_ids_.empty() || signal_number == SIGKILL) {
    for (const ProcessInfo& process : find_descendants()) ::kill(process.pid, signal_number);
  }
  for (const int group_id : group_ids_) ::kill(-group_id, signal_number);
}

void ProcessTree::kill() { request_stop(SIGKILL); }

void ProcessTree::suspend() {
  request_stop(SIGSTOP);
  (void)raise(SIGSTOP);
  request_stop(SIGCONT);
}

}  // namespace unisono::os
