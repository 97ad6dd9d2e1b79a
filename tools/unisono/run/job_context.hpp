// The state of a running launcher, and the event loop that all of its waits go through.
#pragma once

#include "run/job_state_store.hpp"
#include "run/local_ranks.hpp"
#include "run/output_forwarder.hpp"

namespace unisono::cli {

struct JobContext {
  void run_event_loop(Millis timeout) {
    supervisor.wait(std::min(timeout, time_until(output.flush_prompt())));
  }

  /// Returns whether `is_done` holds. Also returns when another stop signal arrives.
  bool wait_until(Instant deadline, const std::function<bool()>& is_done,
                  Millis poll_interval = Millis(20'000)) {
    constexpr Millis refresh_interval{100};
    const std::size_t signal_count = supervisor.get_stop_signals().size();
    if (nodes.is_multi_node()) poll_interval = std::min(poll_interval, refresh_interval);
    while (!is_done()) {
      if (supervisor.get_stop_signals().size() != signal_count || Clock::now() >= deadline)
        return false;
      run_event_loop(std::min(time_until(deadline), poll_interval));
      if (Clock::now() < next_refresh) continue;
      state.refresh();
      next_refresh = deadline_after(refresh_interval / 2);
    }
    return true;
  }

  /// Follows the reported causes from the failed local `rank` to the rank that failed first.
  AttemptResult find_root_cause(int rank);
  /// Sends `signal`, by default SIGTERM, and kills the ranks that outlive the stop timeout.
  void stop_ranks(std::optional<int> signal);
  /// Terminates the processes that the ranks have left running.
  void stop_descendants();
  /// Queues all output that remains in the pipes, and closes them.
  void drain_output();

  os::ProcessSupervisor& supervisor;
  const NodeGroup& nodes;
  OutputForwarder& output;
  JobStateStore state{nodes, supervisor, [this](Millis timeout) { run_event_loop(timeout); }};
  LocalRanks ranks{supervisor, nodes.get_first_rank()};
  Instant next_refresh = {};
};

}  // namespace unisono::cli
