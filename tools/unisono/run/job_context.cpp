#include "run/job_context.hpp"

#include <set>

#include "base/bytes.hpp"

#include "base/text.hpp"

namespace unisono::cli {

constexpr std::size_t final_output_bytes = 2 * MiB;  // More than a pipe can hold.

AttemptResult JobContext::find_root_cause(int rank) {
  constexpr Millis exit_timeout{5000};  // For a blamed rank: unloading PyTorch takes seconds.
  std::string cause;
  for (std::set<int> visited{rank}; const auto blamed_rank = state.get_blamed_rank(rank);) {
    if (!visited.insert(*blamed_rank).second) break;
    wait_until(deadline_after(exit_timeout),
               [&] { return ranks.get_exit(*blamed_rank) || state.get_result(); });
    const auto exit = ranks.get_exit(*blamed_rank);
    if (!exit || !exit->has_failed()) {
      cause = format_text(" after rank {} {} while it was still needed", *blamed_rank,
                          exit ? "exited with code 0" : "left the group");
      break;
    }
    rank = *blamed_rank;
  }
  const os::Exit exit = *ranks.get_exit(rank);
  const auto message =
      format_text("{} failed first: it {}{}.", ranks.describe_rank(rank), exit.describe(), cause);
  return {exit.get_status(), message, RestartRule::within_limit};
}

void JobContext::stop_ranks(std::optional<int> signal) {
  const auto have_exited = [&] { return ranks.get_running_count() == 0; };
  if (have_exited()) return;
  supervisor.request_stop(signal);
  if (wait_until(deadline_after(nodes.get_policy().stop_timeout), have_exited)) return;
  supervisor.kill();
  wait_until(deadline_after(stop_grace_period), have_exited);
}

void JobContext::stop_descendants() {
  constexpr Millis exit_timeout{1000};  // Before they get a signal.
  const auto have_exited = [&] { return !supervisor.has_descendants(); };
  supervisor.allow_output(final_output_bytes);
  if (wait_until(deadline_after(exit_timeout), have_exited, tick_interval)) return;
  supervisor.request_stop(std::nullopt);
  wait_until(deadline_after(stop_grace_period), have_exited, tick_interval);
  const auto kill_remaining = [&] {
    supervisor.kill();
    return have_exited();
  };
  wait_until(deadline_after(stop_grace_period), kill_remaining, tick_interval);
}

// A process that could not be killed may keep a pipe open, so the wait for EOF is bounded.
void JobContext::drain_output() {
  supervisor.allow_output(final_output_bytes);
  wait_until(deadline_after(stop_grace_period), [&] { return !supervisor.has_open_output(); });
  supervisor.wait(Millis(0));
  supervisor.close_output();
  output.flush();
}

}  // namespace unisono::cli
