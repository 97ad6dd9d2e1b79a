#include "run/job.hpp"

#include <cstdlib>
#include <future>

#include "diagnostics/job_registry.hpp"
#include "os/cpu_topology.hpp"
#include "os/thread.hpp"
#include "run/job_context.hpp"
#include "run/summary.hpp"

#include "base/text.hpp"

namespace unisono::cli {
namespace {

// Lets ranks that fail for the same reason all print their errors before they are stopped.
constexpr Millis exit_grace_period{250};
constexpr Millis straggler_warning_delay{20'000};

// Runs attempts until one succeeds, the policy allows no further restart, or an elastic job needs
// another round.
class Job : JobContext {
 public:
  Job(const JobSpec& spec, os::ProcessSupervisor& processes, const NodeGroup& group,
      OutputForwarder& forwarder, const OutputRouter& router)
      : JobContext{processes, group, forwarder}, spec_(spec), router_(router) {}

  /// Returns nullopt if the job continues in the next round.
  std::optional<JobResult> run() {
    do {
      spawn_ranks();
      monitor_ranks();
      if (!is_stopping() && state.get_result()) stop_and_report(*state.get_result());
      if (nodes.is_elastic() && can_restart()) {
        begin_restart();
        wait_for_output();
        return std::nullopt;
      }
    } while (try_restart());
    // An elastic job can continue without a node that was stopped, unless it has the store.
    const bool is_leaving = is_stopping() && nodes.is_elastic() && nodes.get_node_index() != 0;
    if (const auto status = supervisor.get_stop_status()) {
      const auto message =
          format_text("the launcher ({}) received a stop signal.", os::describe_process());
      if (is_leaving) {
        state.propose_result({*status, message, RestartRule::within_limit});
      } else if (!spec_.is_disconnected() || !try_withdraw_ranks()) {
        state.abort_job({*status, message});
      }
      stop_ranks(supervisor.get_stop_signals()[0]);
    }
    clean_up_attempt();
    if (!is_stopping() && !state.get_result()) report_summary();
    wait_for_output();
    report_warnings();  // The last write may have failed.
    wait_for_output();
    wait_until(deadline_after(stop_grace_period),
               [&] { return cleanup_queue_.get_task_count() == 0; });
    const Millis linger_timeout = state.get_result() ? stop_grace_period : policy_.node_timeout;
    wait_until(std::min(deadline_after(linger_timeout), exit_barrier_deadline_),
               [&] { return !nodes.has_store_clients(); });
    if (!is_leaving) state.record_departure();
    const int status = get_exit_status();
    return JobResult{status, final_message_,
                     !state.is_store_lost() && (status != 0 || state.are_all_exits_known())};
  }

  [[nodiscard]] int get_restart_count() const { return restart_count_; }

 private:
  [[nodiscard]] int get_exit_status() const {
    if (const auto status = supervisor.get_stop_status()) return *status;
    if (const auto& result = state.get_result()) return result->status;
    return output.get_error() ? 1 : 0;
  }

  void spawn_ranks() {
    straggler_deadline_.reset();
    exit_barrier_deadline_ = Instant::max();
    ranks.first_child = supervisor.get_exited_indices().size();
    ranks.spawned_count = recorded_exit_count_ = 0;
    output.set_routes(router_.make_routes(state.get_attempt()));
    // The log files must be open, and restarts must not accumulate output.
    wait_for_output();
    if (const auto error = output.get_error(); error && state.get_attempt() == 0) {
      has_reported_output_error_ = true;
      state.abort_job({1, format_text("{}: {}", os::get_host_name(), *error)});
    }
    for (int i = 0; i < spec_.rank_count && !is_stopping() && !state.get_result(); ++i) {
      needs_cleanup_ = true;
      os::Environment variables;
      if (!spec_.device_variables.empty()) variables = spec_.device_variables[i];
      variables.merge(nodes.make_environment(i, restart_count_));
      variables.insert(spec_.variables.begin(), spec_.variables.end());
      // Otherwise each rank would start a thread for every core.
      if (spec_.rank_count > 1 && !os::get_environment_variable("OMP_NUM_THREADS")) {
        variables["OMP_NUM_THREADS"] =
            std::to_string(std::max(os::get_usable_core_count() / spec_.rank_count, 1));
      }
      const os::StandardStreams streams = output.make_streams(i, variables);
      // A rank inherits the mask, so all of its memory is first touched on its own NUMA node.
      const std::vector<int> launcher_processors = os::list_usable_cores();
      try {
        if (!spec_.processors.empty()) os::set_affinity(spec_.processors[i]);
        std::vector<std::string> command = spec_.command;
        for (std::string& argument : command)  // torchrun's macro.
          argument = replace_all(argument, "${local_rank}", std::to_string(i));
        supervisor.spawn(command, variables, streams);
        ++ranks.spawned_count;
      } catch (const Error& error) {
        state.abort_job({1, format_text("{}: {}", os::get_host_name(), error.what())});
      }
      if (!spec_.processors.empty()) os::set_affinity(launcher_processors);
    }
  }

  // Returns once the attempt has succeeded or has a result, or a stop signal has arrived.
  void monitor_ranks() {
    if (is_stopping()) return;
    const auto& losses = state.get_node_losses();
    wait_until(Instant::max(), [&] {
      record_exits();
      report_stragglers();
      report_warnings();
      if (state.get_result()) return true;
      if (is_below_min_ranks() && (ranks.find_first_failure() || !losses.empty())) return true;
      if (recorded_exit_count_ != ranks.spawned_count) return false;
      exit_barrier_deadline_ =
          std::min(exit_barrier_deadline_, deadline_after(policy_.exit_barrier_timeout));
      if (Clock::now() >= exit_barrier_deadline_) return true;
      // Below min_ranks, the node of the failed rank is about to propose the result.
      return (state.are_all_exits_known() && !is_below_min_ranks()) ||
             (!nodes.is_fault_tolerant() && !nodes.has_store_clients());
    });
    state.refresh();
    if (is_stopping() || state.get_result() || !is_below_min_ranks()) return;
    AttemptResult result{1, losses.empty() ? "a rank on another node failed." : losses.back()};
    if (nodes.is_elastic()) result.restart_rule = RestartRule::within_limit;
    if (const auto rank = ranks.find_first_failure()) result = find_root_cause(*rank);
    if (policy_.min_ranks < nodes.get_world_size())
      result.message += format_text(" Fewer than {} ranks are left.", policy_.min_ranks);
    state.propose_result(result);
  }

  // Records the local ranks' exits in the store, and reports the failures that the job survives.
  void record_exits() {
    const auto report_if_tolerated = [&](const std::string& failure) {
      if (is_below_min_ranks() || state.get_result()) return;
      supervisor.wait(Millis(0));  // The rank's final output precedes the message.
      output.print_message(format_text("{} The job continues with {} of {} ranks.", failure,
                                       state.get_survivor_count(), nodes.get_world_size()),
                           Color::yellow);
    };
    for (; recorded_exit_count_ < std::ssize(ranks.get_exited_ranks()); ++recorded_exit_count_) {
      const int rank = ranks.get_exited_ranks()[recorded_exit_count_];
      const os::Exit exit = *ranks.get_exit(rank);
      post_registry_cleanup();
      state.record_exit(rank, exit.has_failed() ? RankOutcome::failed : RankOutcome::succeeded);
      if (exit.has_failed())
        report_if_tolerated(format_text("{} {}.", ranks.describe_rank(rank), exit.describe()));
    }
    for (; reported_loss_count_ < state.get_node_losses().size(); ++reported_loss_count_)
      report_if_tolerated(state.get_node_losses()[reported_loss_count_]);
  }

  // Records the running local ranks as failed, if the job can continue without them.
  bool try_withdraw_ranks() {
    record_exits();
    if (state.get_survivor_count() - ranks.get_running_count() < policy_.min_ranks) return false;
    for (const int rank : nodes.get_ranks(nodes.get_node_index()))
      state.record_exit(rank, RankOutcome::failed);
    return true;
  }

  // A killed rank leaves files that contain its private key. One queued task covers all exits.
  void post_registry_cleanup() {
    if (cleanup_queue_.get_task_count() < 2)
      cleanup_queue_.post_task(JobRegistry::remove_stale_entries);
  }

  void report_warnings() {
    if (const auto error = output.get_error(); error && !has_reported_output_error_) {
      has_reported_output_error_ = true;
      output.print_message(format_text("output was lost: {}.", *error), Color::red);
    }
    if (!state.get_rejection().empty() && state.get_rejection() != reported_rejection_) {
      reported_rejection_ = state.get_rejection();
      report_once(reported_rejection_, Color::yellow);
    }
  }

  // The other ranks may have excluded a suspended rank. Only the user can distinguish it from one
  // that is still writing a checkpoint.
  void report_stragglers() {
    const auto exited = ranks.get_exited_ranks();
    if (exited.empty() || ranks.get_exit(exited.back())->has_failed()) return;
    if (policy_.min_ranks == nodes.get_world_size() || ranks.get_running_count() == 0) return;
    if (!straggler_deadline_) straggler_deadline_ = deadline_after(straggler_warning_delay);
    if (Clock::now() < *straggler_deadline_) return;
    straggler_deadline_ = Instant::max();
    for (int rank = ranks.first_rank; rank < ranks.first_rank + ranks.spawned_count; ++rank) {
      if (ranks.get_exit(rank)) continue;
      output.print_message(ranks.describe_rank(rank) +
                               " is still running after other ranks finished. If they excluded it, "
                               "kill it to end the job.",
                           Color::yellow);
    }
  }

  void report_summary() {
    if (!spec_.prints_summary || nodes.get_world_size() == 1 || state.is_store_lost()) return;
    if (spec_.is_agent() && nodes.get_node_index() != 0) return;
    report_final_message(format_summary(state.read_statistics(), nodes.get_world_size()),
                         std::nullopt);
  }

  void report_final_message(const std::string& message, std::optional<Color> color) {
    if (spec_.is_agent()) {
      final_message_ = message;
    } else {
      output.print_message(message, color);
    }
  }

  // For a message that every node has. Agents share one terminal.
  void report_once(const std::string& message, Color color) {
    if (!spec_.is_agent() || nodes.get_node_index() == 0) output.print_message(message, color);
  }

  // No rank of the new attempt may start while a rank of the previous one can write to the store.
  [[nodiscard]] bool can_restart() const {
    const auto& result = state.get_result();
    if (is_stopping() || !result || ranks.get_running_count() != 0) return false;
    if (nodes.is_elastic() && state.is_store_lost()) return false;
    return result->restart_rule == RestartRule::always ||
           (result->restart_rule == RestartRule::within_limit &&
            restart_count_ < policy_.max_restarts);
  }

  void begin_restart() {
    if (state.get_result()->restart_rule == RestartRule::within_limit) ++restart_count_;
    state.begin_next_attempt();
  }

  // Returns whether all nodes are ready for another attempt.
  bool try_restart() {
    if (!can_restart()) return false;
    begin_restart();
    const auto& result = state.get_result();
    wait_until(Instant::max(), [&] {
      if (const auto& losses = state.get_node_losses(); !losses.empty())
        state.abort_job({1, losses.back() + " The job cannot restart without it."});
      return is_stopping() || result || state.are_all_nodes_ready();
    });
    if (result) report_final_message(result->message, Color::red);
    if (result || is_stopping()) return false;
    report_once(format_text("restart {} of {}.", restart_count_, policy_.max_restarts),
                Color::yellow);
    return true;
  }

  void stop_and_report(AttemptResult result) {
    wait_until(deadline_after(exit_grace_period), [&] { return ranks.get_running_count() == 0; });
    const bool is_failure = result.restart_rule != RestartRule::always;
    // An agent's count would omit the other hosts.
    if (const int count = ranks.get_running_count(); count != 0 && is_failure && !spec_.is_agent())
      result.message += format_text(" Stopped {} other rank{}.", count, count == 1 ? "" : "s");
    stop_ranks(std::nullopt);
    clean_up_attempt();
    if (can_restart()) {
      report_once(result.message, is_failure ? Color::red : Color::yellow);
    } else {
      report_final_message(result.message, Color::red);
    }
  }

  void clean_up_attempt() {
    if (!std::exchange(needs_cleanup_, false)) return;
    stop_descendants();
    post_registry_cleanup();
    drain_output();
  }

  // A slow reader of the output has a timeout only after a stop signal.
  void wait_for_output() {
    wait_until(Instant::max(), [&] { return output.is_drained() || is_stopping(); });
    if (is_stopping() && !output_deadline_) output_deadline_ = deadline_after(shutdown_timeout);
    if (output_deadline_) wait_until(*output_deadline_, [&] { return output.is_drained(); });
  }

  [[nodiscard]] bool is_stopping() const { return supervisor.get_stop_status().has_value(); }
  [[nodiscard]] bool is_below_min_ranks() const {
    return state.get_survivor_count() < policy_.min_ranks;
  }

  const JobSpec& spec_;
  const OutputRouter& router_;
  const FailurePolicy& policy_ = nodes.get_policy();
  int restart_count_ = nodes.get_restart_count();
  std::string final_message_;
  Instant exit_barrier_deadline_ = Instant::max();
  TaskQueue cleanup_queue_{supervisor};
  bool needs_cleanup_ = false;
  bool has_reported_output_error_ = false;
  std::string reported_rejection_;
  std::optional<Instant> output_deadline_;
  std::optional<Instant> straggler_deadline_;
  int recorded_exit_count_ = 0;
  std::size_t reported_loss_count_ = 0;
};

// A rendezvous blocks on name lookups, the store and stderr, so it runs on a separate thread.
void run_rendezvous(os::ProcessSupervisor& supervisor, const std::function<void()>& join) {
  auto rendezvous = os::start_async(join);
  while (rendezvous.wait_for(tick_interval) != std::future_status::ready) {
    supervisor.wait(Millis(0));
    // That thread cannot be joined, and no rank is running.
    if (const auto status = supervisor.get_stop_status()) std::_Exit(*status);
  }
  rendezvous.get();
}

}  // namespace

int run_job(const JobSpec& spec) {
  os::ProcessSupervisor supervisor(JobRegistry::remove_stale_entries);
  return run_job(spec, supervisor).status;
}

JobResult run_job(const JobSpec& spec, os::ProcessSupervisor& supervisor) {
  const Settings settings = Settings::from_environment();
  (void)settings.get_advertised_interfaces();  // Reports an invalid value once, not once per rank.
  os::raise_descriptor_limit();
  for (const int signal : spec.extra_stop_signals) supervisor.add_stop_signal(signal);
  std::unique_ptr<NodeGroup> nodes;
  run_rendezvous(supervisor, [&] {
    nodes = std::make_unique<NodeGroup>(spec.nodes, spec.rank_count, spec.policy, settings);
  });
  OutputForwarder output(spec.console, supervisor);
  const OutputRouter router(spec.output, spec.console, *nodes);
  if (const auto directory = router.get_temporary_directory())
    output.print_message(format_text("the logs of {} are in {}", os::get_host_name(), *directory),
                         {});
  while (true) {
    int restart_count = 0;
    {
      Job job(spec, supervisor, *nodes, output, router);
      if (auto result = job.run()) return std::move(*result);
      restart_count = job.get_restart_count();
    }
    run_rendezvous(supervisor, [&] { nodes->join_next_round(restart_count); });
    output.print_message(format_text("restarting with {} node{}.", nodes->get_node_count(),
                                     nodes->get_node_count() == 1 ? "" : "s"),
                         Color::yellow);
  }
}

}  // namespace unisono::cli
