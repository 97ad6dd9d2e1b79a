// The launchers of one job, one on each host, and the store that they share with their ranks.
#pragma once

#include <ranges>

#include "bootstrap/store_discovery.hpp"
#include "config/settings.hpp"
#include "os/process/process_supervisor.hpp"
#include "unisono/store.hpp"

namespace unisono::cli {

/// How long processes get to exit after a signal, by default.
inline constexpr Millis stop_grace_period{5000};

/// How the job responds to failures. Node 0's max_restarts and min_ranks apply to all nodes.
struct FailurePolicy {
  int max_restarts = 0;
  /// The job continues while at least this many ranks have not failed. 0 means all of them.
  int min_ranks = 0;
  /// Node 0 checks the others' heartbeats at this interval, and they wait this long for its store.
  Millis node_timeout = std::chrono::seconds(30);
  /// The time between the signal that stops a rank and SIGKILL.
  Millis stop_timeout = stop_grace_period;
  /// How long a launcher whose ranks have all exited waits for the other nodes.
  Millis exit_barrier_timeout = Millis::max();
};

struct NodeSpec {
  /// In an elastic job, the maximum.
  int count = 1;
  /// Set only in an elastic job.
  std::optional<int> min_count = std::nullopt;
  /// If unset, the launcher that can listen at `master` is node 0, and the others are numbered in
  /// order of arrival.
  std::optional<int> rank = std::nullopt;
  bool may_host_store = true;
  os::Address master = {};  // The host may be a name or an IP address.
  /// If set, replaces `master`.
  std::shared_ptr<const StoreDiscovery> discovery = nullptr;
  Millis timeout = std::chrono::minutes(30);
  /// How long an elastic job that has `min_count` nodes waits for more.
  Millis last_call_timeout = std::chrono::seconds(30);
  std::string run_id = {};  // Random if empty.
  std::string role = {};
  /// If not empty on node 0, the value of MASTER_ADDR in a multi-node job.
  std::string local_address = {};
};

/// One membership of an elastic job. Each restart begins a new round.
struct Round {
  int index = 0;
  int node_index = 0;
  std::vector<std::string> members = {};  // Each node's claim.
};

class NodeGroup {
 public:
  /// Blocks until all nodes have arrived.
  NodeGroup(NodeSpec spec, int local_rank_count, const FailurePolicy& policy,
            const Settings& settings);

  /// For an elastic job. Blocks until the next round has started. Node 0's `restart_count` applies.
  void join_next_round(int restart_count);

  [[nodiscard]] bool is_multi_node() const { return spec_.count > 1; }
  [[nodiscard]] bool is_elastic() const { return spec_.min_count.has_value(); }
  [[nodiscard]] bool can_grow() const { return get_node_count() < spec_.count; }
  [[nodiscard]] int get_round_index() const { return round_.index; }
  /// The number of restarts that preceded this round.
  [[nodiscard]] int get_restart_count() const { return restart_count_; }
  [[nodiscard]] int get_node_count() const { return static_cast<int>(host_names_.size()); }
  [[nodiscard]] int get_node_index() const { return round_.node_index; }
  [[nodiscard]] const std::string& get_host_name(int node) const { return host_names_[node]; }
  [[nodiscard]] int get_world_size() const { return first_ranks_.back(); }
  [[nodiscard]] int get_first_rank() const { return first_ranks_[get_node_index()]; }
  [[nodiscard]] int get_local_rank_count() const { return local_rank_count_; }
  [[nodiscard]] auto get_ranks(int node) const {
    return std::views::iota(first_ranks_[node], first_ranks_[node + 1]);
  }
  [[nodiscard]] const std::string& get_run_id() const { return run_id_; }
  [[nodiscard]] const std::string& get_role() const { return spec_.role; }
  [[nodiscard]] const FailurePolicy& get_policy() const { return policy_; }
  /// Whether the job can survive a failure, so that no node can determine its outcome alone.
  [[nodiscard]] bool is_fault_tolerant() const {
    return policy_.max_restarts > 0 || policy_.min_ranks < get_world_size() || is_elastic();
  }
  [[nodiscard]] const std::shared_ptr<KeyValueStore>& get_store() const { return store_; }
  /// torchrun's variables, and the store's address and token.
  [[nodiscard]] os::Environment make_environment(int local_rank, int restart_count) const;
  /// Whether this is node 0 and other nodes still use its store, so that it must not exit.
  [[nodiscard]] bool has_store_clients() const {
    return is_multi_node() && has_remote_store_clients();
  }

 private:
  [[nodiscard]] BootstrapDeadline make_deadline() const;
  void run_rendezvous(const Settings& settings);
  void exchange_node_infos(BootstrapDeadline& deadline);

  NodeSpec spec_;
  int local_rank_count_;
  FailurePolicy policy_;
  Round round_;
  int restart_count_ = 0;
  std::vector<int> first_ranks_;
  std::vector<std::string> host_names_;
  int first_role_rank_ = 0;
  int role_world_size_;
  std::string token_;
  std::string run_id_;
  std::string master_host_ = os::loopback;
  std::optional<StoreServer> server_;
  os::Address store_address_;
  std::shared_ptr<KeyValueStore> store_;
};

}  // namespace unisono::cli
