// Starts this host's ranks of a job and supervises them until they exit.
#pragma once

#include "run/nodes.hpp"
#include "run/output_routes.hpp"

namespace unisono::cli {

struct JobSpec {
  /// Whether a coordinator has started this launcher, and prints the JobResult.
  [[nodiscard]] bool is_agent() const { return console.write_output != nullptr; }

  int rank_count = 1;
  std::vector<std::string> command;
  NodeSpec nodes;
  os::Environment variables = {};
  FailurePolicy policy = {};
  OutputSpec output = {};
  Console console = {};
  bool prints_summary = false;
  std::vector<std::vector<int>> processors = {};  // For each rank. Empty if ranks are not bound.
  /// For each rank, the variables that restrict it to one GPU. Empty if ranks are not restricted.
  std::vector<os::Environment> device_variables = {};
  std::vector<int> extra_stop_signals = {};
  /// Whether the stop signal is that of an agent that has lost its coordinator.
  std::function<bool()> is_disconnected = [] { return false; };
};

struct JobResult {
  /// 0, or the exit status of the rank that failed first.
  int status = 0;
  /// Only for an agent: why the job failed or, on node 0, its summary.
  std::string message = {};
  /// False if the launcher has lost the store, or has not waited for the other nodes.
  bool is_agreed = true;
};

/// Resolves a number, or auto, cpu, gpu or xpu as torchrun does. Errors name `source`, the option
/// or variable that `value` came from.
int resolve_rank_count(const std::string& value, const std::string& source);

/// Returns the exit status.
int run_job(const JobSpec& spec);
JobResult run_job(const JobSpec& spec, os::ProcessSupervisor& supervisor);

}  // namespace unisono::cli
