// The children and their descendants belong to a job object. The system kills its members when the
// last handle to it closes, which happens when this process exits.
#include <csignal>

#include "os/process/process_tree.hpp"

namespace unisono::os {

const unsigned ProcessTree::spawn_flags = 0;
const std::optional<int> ProcessTree::suspend_signal = std::nullopt;

std::vector<int> ProcessTree::get_stop_signals() { return {SIGINT, SIGBREAK, SIGHUP}; }

ProcessTree::ProcessTree(const std::function<void()>& /*cleanup*/)
    : job_(CreateJobObjectW(nullptr, nullptr)) {
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits{};
  limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
  if (job_ == nullptr || SetInformationJobObject(job_, JobObjectExtendedLimitInformation, &limits,
                                                 sizeof limits) == 0) {
    check_status(get_last_error(), "create a job object");
  }
}

ProcessTree::~ProcessTree() { CloseHandle(job_); }

// This fails only if the child has already exited.
void ProcessTree::adopt(uv_process_t& child) {
  AssignProcessToJobObject(job_, child.process_handle);
}

void ProcessTree::handle_exit(uv_process_t& /*child*/, bool /*has_failed*/) {}

void ProcessTree::reap_orphans() {}

bool ProcessTree::has_descendants() const {
  JOBOBJECT_BASIC_ACCOUNTING_INFORMATION accounting{};
  QueryInformationJobObject(job_, JobObjectBasicAccountingInformation, &accounting,
                            sizeof accounting, nullptr);
  return accounting.ActiveProcesses != 0;
}

// The children share this console, so they have received Ctrl-C too. A generated event would also
// reach the console's other processes. The grace period still applies, and a child sees a peer's
// exit as an error.
void ProcessTree::request_stop(std::optional<int> /*signal*/) {}

void ProcessTree::kill() { TerminateJobObject(job_, 1); }

void ProcessTree::suspend() {}

}  // namespace unisono::os
