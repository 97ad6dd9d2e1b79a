// The state that a job's launchers share through their store: rank exits, heartbeats, and the
// reason why an attempt failed. Each attempt has separate keys.
#pragma once

#include "bootstrap/launcher_reporter.hpp"
#include "run/nodes.hpp"
#include "run/task_queue.hpp"

namespace unisono::cli {

/// After a stop signal, how long to wait for the store or for a reader of the output.
inline constexpr Millis shutdown_timeout{2000};

enum class RankOutcome : std::uint8_t { succeeded, failed };

enum class RestartRule : std::uint8_t {
  never,         // A restart cannot succeed.
  within_limit,  // A restart counts towards max_restarts.
  always,        // The attempt ended to admit a node.
};

struct AttemptResult {
  int status;
  std::string message;
  RestartRule restart_rule = RestartRule::never;
};

class JobStateStore {
 public:
  /// Store requests run on a background thread. Meanwhile `run_event_loop` is called repeatedly,
  /// with a timeout.
  JobStateStore(const NodeGroup& nodes, os::ProcessSupervisor& supervisor,
                std::function<void(Millis)> run_event_loop);

  [[nodiscard]] int get_attempt() const { return attempt_; }
  /// Advances to the next attempt. The local ranks must have exited.
  void begin_next_attempt();
  /// Whether every node has advanced to this attempt.
  bool are_all_nodes_ready() {
    return add_to_counter(make_key("ready"), 0) == nodes_.get_node_count();
  }

  /// Sends this node's heartbeat and reads the other nodes' updates. Call it periodically.
  void refresh();
  void record_exit(int rank, RankOutcome outcome);
  /// The number of ranks in the whole job that have not failed.
  [[nodiscard]] int get_survivor_count() const;
  /// Whether every rank's exit is recorded, or no more can be because the store is lost.
  [[nodiscard]] bool are_all_exits_known() const {
    return is_store_lost_ || std::ssize(outcomes_) == nodes_.get_world_size();
  }
  /// A message for each lost node. Its ranks count as failed, unless they had already exited.
  [[nodiscard]] const std::vector<std::string>& get_node_losses() const { return node_losses_; }

  [[nodiscard]] bool is_store_lost() const { return is_store_lost_; }
  /// What the ranks of all nodes have reported in this attempt.
  std::vector<RankStatistics> read_statistics() {
    return RankStatistics::decode_all(read_value(RankStatistics::key));
  }

  /// The warning about the last launcher that was rejected from the job, or empty.
  [[nodiscard]] const std::string& get_rejection() const { return rejection_; }
  /// Records that this launcher is about to exit.
  void record_departure();

  /// The peer that `rank` has reported as the cause of its failure.
  std::optional<int> get_blamed_rank(int rank);
  /// Proposes the result of this attempt. The first proposal from any node wins.
  void propose_result(const AttemptResult& result);
  /// Fails the job, even if another node has just decided on a restart.
  void abort_job(const AttemptResult& result);
  [[nodiscard]] const std::optional<AttemptResult>& get_result() const { return result_; }

 private:
  struct Heartbeat {
    std::int64_t count = 0;
    Instant last_changed_at = Clock::now();
    bool is_lost = false;
  };

  template <class Request, class Result = std::invoke_result_t<Request, KeyValueStore&>>
  Result run_request(Request request);
  void wait_for_store();
  std::string read_value(std::string key);
  std::int64_t add_to_counter(std::string key, std::int64_t amount);
  void process_heartbeats();
  void restart_for_waiting_nodes();
  [[nodiscard]] std::string make_key(std::string_view name, int attempt_offset = 0) const;

  const NodeGroup& nodes_;
  const Millis node_timeout_ = nodes_.get_policy().node_timeout;
  os::ProcessSupervisor& supervisor_;
  std::function<void(Millis)> run_event_loop_;
  TaskQueue requests_;
  std::string rejection_;
  int attempt_ = nodes_.get_round_index();
  std::map<int, RankOutcome> outcomes_;  // By rank, for those that have exited.
  std::optional<AttemptResult> result_;
  std::vector<std::string> node_losses_;
  std::vector<Heartbeat> heartbeats_;
  bool is_store_lost_ = false;
};

}  // namespace unisono::cli
