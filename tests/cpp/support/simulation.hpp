// The real engine and algorithms over simulated links, on one thread, under a seeded scheduler.
// Links have little capacity and random delays, so that every blocking path is exercised.
#pragma once

#include <array>
#include <climits>
#include <deque>
#include <map>
#include <random>

#include "api/call.hpp"
#include "runtime/progress_engine.hpp"
#include "support/collective_checker.hpp"
#include "support/simulated_socket.hpp"
#include "transport/tcp/exit_detector.hpp"

namespace unisono::testing {

/// `usual_count`, times the factor that `dev.py test --all` sets.
std::uint64_t get_seed_count(std::uint64_t usual_count);

class Simulation {
 public:
  /// `hosts` has a label for each rank. A nonzero `chunk_bytes` overrides the selected chunk size,
  /// to get many chunks from little data.
  Simulation(const std::vector<int>& hosts, std::uint64_t seed, std::size_t chunk_bytes = 0);
  ~Simulation();

  struct Outcome {
    bool has_ended = false;
    std::optional<Error> error;
    std::string verification_error;  // See CollectiveChecker::verify().
  };
  struct FaultPoint {
    int rank;
    int turn;  // The fault replaces this turn of the rank.
  };
  /// The faults to inject while the ranks run a case, agree on its outcome, and shrink.
  struct FaultPlan {
    std::vector<FaultPoint> deaths = {};
    /// From this round of the scheduler on, nothing passes between the two ranks of any pair.
    int cut_round = 0;
    std::vector<std::pair<int, int>> cuts = {};
    /// From this round on they carry data again, unless an end has timed out.
    int heal_round = INT_MAX;
    /// Each rank's operating system. With none, all run Linux.
    std::vector<System> systems = {};
    /// The rank is suspended at that turn until all others have finished.
    std::optional<FaultPoint> stop = std::nullopt;
    /// Deadlines pass at random, however soon a rank would have answered.
    bool has_random_timeouts = false;
  };
  struct Recovery {
    Outcome outcome;
    bool has_exited = false;
    int ended_vote_count = 0;
    std::array<std::optional<Decision>, 2> decisions;  // Of agree and of shrink.
    std::vector<std::vector<int>> commits;             // The members at each step of train().
  };
  struct Costs {
    std::size_t network_bytes = 0;  // The maximum that a rank sent to other hosts.
    std::size_t rounds = 0;         // The longest chain of dependent frames.
    std::size_t links = 0;          // The maximum over all ranks.
  };

  /// Runs `cases[rank % cases.size()]` on each rank, until all complete or none makes progress.
  std::vector<Outcome> run(const std::vector<Case>& cases,
                           std::optional<FaultPoint> death = std::nullopt);
  std::vector<Recovery> recover(const Case& test_case, FaultPlan faults);
  /// Each rank repeats a collective and a vote, and shrinks after each failure, until it has
  /// committed `step_count` steps or is excluded. Then it exits, with or without closing.
  std::vector<Recovery> train(int step_count, FaultPlan faults);
  /// Runs all_reduce, reduce, broadcast, all_gather or reduce_scatter only for its costs. All ranks
  /// share one buffer of zeros, so that a large world takes little time and memory. Every frame
  /// takes one tick, on links of unlimited capacity, so the schedule adds no rounds.
  Costs measure_costs(CallKind kind, std::size_t bytes);
  [[nodiscard]] Costs get_costs() const;
  [[nodiscard]] int get_turn_count(int rank) const;

  /// Lets `rank` export its buffers, as if they came from Group::allocate(). Call it before run(),
  /// whose cases must then have even blocks.
  void enable_zero_copy(int rank);
  /// Makes all exports read-only, as on Windows.
  void forbid_export_writes() { allows_export_writes_ = false; }
  /// The bytes that all ranks have accessed through BufferExporter::get_peer_buffer().
  [[nodiscard]] std::size_t get_imported_bytes() const { return imported_bytes_; }

  // For tests that drive the links themselves. Transport::wait() delivers a rank's events.
  Transport& get_transport(int rank);
  void disable_delays() { injects_delays_ = false; }
  void cut_link(int rank, int peer) { faults_.cuts.emplace_back(rank, peer); }
  void kill_rank(int rank);

 private:
  struct FrameQueue;
  class SimulatedLink;
  class SimulatedExporter;
  class Rank;

  bool run_round(bool is_stalled);
  void run_until_idle(int max_idle_seconds);
  [[nodiscard]] bool is_cut(int a, int b) const;
  [[nodiscard]] System get_system(int rank) const;
  [[nodiscard]] std::vector<Recovery> get_states() const;

  std::vector<int> hosts_;
  std::uint64_t seed_;
  std::mt19937_64 random_;
  FaultPlan faults_;
  int round_count_ = 0;
  std::size_t imported_bytes_ = 0;
  bool allows_export_writes_ = true;
  bool injects_delays_ = true;
  std::size_t tick_ = 0;  // Nonzero only in measure_costs().
  Instant now_ = Instant() + std::chrono::hours(1);
  Instant cut_time_;  // `now_` when the cuts began.
  std::vector<std::unique_ptr<Rank>> ranks_;
};

}  // namespace unisono::testing
