// At most one group ever continues, and an excluded rank does not block the others.
#include "support/ranks.hpp"
#include "support/simulation.hpp"

namespace unisono::testing {
namespace {

using ExitState = tcp::ExitDetector::State;

constexpr std::array all_systems{System::gnu_linux, System::macos, System::windows};

/// Two detectors on one connection. The tests examine what `local` concludes about `remote`.
struct DetectorPair {
  DetectorPair(System local_system, System remote_system)
      : local(local_system == System::windows),
        remote(remote_system == System::windows),
        local_socket(local_system),
        remote_socket(remote_system) {
    for (int round = 0; round < 4; ++round) {
      remote.poll(remote_socket, now);
      poll_local();
    }
    EXPECT_EQ(local.get_state(), ExitState::connected);
  }

  ExitState poll_local() {
    remote_socket.transmit(local_socket);
    local.poll(local_socket, now);
    local_socket.transmit(remote_socket);
    return local.get_state();
  }

  tcp::ExitDetector local;
  tcp::ExitDetector remote;
  SimulatedSocket local_socket;
  SimulatedSocket remote_socket;
  Instant now = Instant() + 1h;
};

void for_each_system_pair(const std::function<void(DetectorPair&)>& test) {
  for (const System local : all_systems) {
    for (const System remote : all_systems) {
      SCOPED_TRACE(::testing::Message() << static_cast<int>(local) << static_cast<int>(remote));
      DetectorPair pair(local, remote);
      test(pair);
    }
  }
}

TEST(ExitDetector, ProvesAKillOnEverySystem) {
  for_each_system_pair([](DetectorPair& pair) {
    pair.remote_socket.close(/*is_killed=*/true);
    EXPECT_EQ(pair.poll_local(), ExitState::exited);
  });
}

TEST(ExitDetector, NeverReportsATimeoutAsAnExit) {
  for (const bool is_local_timeout : {false, true}) {
    for_each_system_pair([&](DetectorPair& pair) {
      pair.now += 15s;
      (is_local_timeout ? pair.local_socket : pair.remote_socket).time_out();
      pair.local.queue_notice();
      EXPECT_EQ(pair.poll_local(), ExitState::failed);
      EXPECT_EQ(pair.poll_local(), ExitState::failed);
    });
  }
}

TEST(ExitDetector, NeverProvesAnExitWithoutADurableNotice) {
  for (const bool is_dropped : {false, true}) {
    for_each_system_pair([&](DetectorPair& pair) {
      pair.remote.queue_notice();
      pair.remote.poll(pair.remote_socket, pair.now);
      while (!pair.remote.are_notices_durable(pair.now)) pair.now += 1ms;
      pair.remote_socket.close(/*is_killed=*/true);
      if (is_dropped) pair.remote_socket.reset();
      EXPECT_TRUE(pair.poll_local() == ExitState::failed || pair.local.get_notice_count() == 1);
    });
  }
}

TEST(ExitDetector, DoesNotWaitForTheLeaseOfAPeerThatAcknowledgesEveryNotice) {
  DetectorPair pair(System::gnu_linux, System::windows);
  pair.local.queue_notice();
  pair.poll_local();
  pair.remote.poll(pair.remote_socket, pair.now);
  pair.local.queue_notice();
  pair.poll_local();
  EXPECT_FALSE(pair.local.are_notices_durable(pair.now));
  pair.remote.poll(pair.remote_socket, pair.now);
  pair.poll_local();
  EXPECT_TRUE(pair.local.are_notices_durable(pair.now));
}

TEST(ExitDetector, HasNoLeaseAfterASuspension) {
  DetectorPair pair(System::macos, System::windows);
  pair.local.expire_lease();
  pair.remote_socket.close(/*is_killed=*/true);
  EXPECT_EQ(pair.poll_local(), ExitState::failed);
}

class SimulatedMembership : public ::testing::Test {
 protected:
  static constexpr int step_count = 3;

  int generate_below(int bound) { return static_cast<int>(random_() % bound); }

  /// Assigns random hosts and operating systems to the ranks.
  Simulation::FaultPlan generate_job(std::uint64_t seed) {
    seed_ = seed;
    random_.seed(seed);
    hosts_.resize(2 + seed % 5);
    Simulation::FaultPlan faults;
    const int host_count = 1 + generate_below(get_size() + 2);
    const int first_system = generate_below(3);
    const int system_stride = generate_below(2);
    for (int& host : hosts_) {
      host = generate_below(host_count);
      faults.systems.push_back(all_systems[(first_system + system_stride * host) % 3]);
    }
    return faults;
  }
  [[nodiscard]] int get_size() const { return static_cast<int>(hosts_.size()); }

  /// Checks that each step was committed by only one group.
  std::vector<Simulation::Recovery> run_steps(const Simulation::FaultPlan& faults) {
    auto ranks = Simulation(hosts_, seed_, 256).train(step_count, faults);
    std::vector<std::vector<int>> groups;
    for (const auto& rank : ranks) {
      EXPECT_TRUE(rank.has_exited) << "a rank hangs with seed " << seed_;
      EXPECT_EQ(rank.outcome.verification_error, "");
      for (std::size_t step = 0; step < rank.commits.size(); ++step) {
        if (step == groups.size()) groups.push_back(rank.commits[step]);
        EXPECT_EQ(rank.commits[step], groups[step]) << "step " << step << " with seed " << seed_;
      }
    }
    return ranks;
  }

  std::uint64_t seed_ = 0;
  std::mt19937_64 random_;
  std::vector<int> hosts_;
};

TEST_F(SimulatedMembership, NeverLetsTwoGroupsCommitAStep) {
  const std::uint64_t seed_count = get_seed_count(1500);
  std::uint64_t shrunk_count = 0;
  for (std::uint64_t seed = 0; seed < seed_count && !HasFailure(); ++seed) {
    Simulation::FaultPlan faults = generate_job(seed);
    const int pivot = generate_below(get_size());
    if (generate_below(2) == 0) faults.stop = {{pivot, generate_below(30)}};
    for (int count = generate_below(3); count > 0; --count)
      faults.deaths.push_back({generate_below(get_size()), generate_below(60)});
    faults.cut_round = generate_below(60);
    faults.heal_round = faults.cut_round + generate_below(200);
    const int cut_kind = generate_below(3);  // None, one host from all others, or random pairs.
    for (int first = 0; first < get_size() && cut_kind != 0; ++first) {
      for (int second = 0; second < get_size(); ++second) {
        const bool is_cut = cut_kind == 1 ? hosts_[first] == hosts_[pivot] : generate_below(3) == 0;
        if (is_cut && hosts_[first] != hosts_[second]) faults.cuts.emplace_back(first, second);
      }
    }
    faults.has_random_timeouts = generate_below(4) == 0;
    shrunk_count += std::ranges::any_of(run_steps(faults), [&](const auto& rank) {
      return std::ssize(rank.commits) == step_count && std::ssize(rank.commits.back()) < get_size();
    });
  }
  EXPECT_GT(shrunk_count, seed_count / 3);
}

TEST_F(SimulatedMembership, LetsOneRankContinueAfterAllOthersExit) {
  for (std::uint64_t seed = 0; seed < get_seed_count(300) && !HasFailure(); ++seed) {
    Simulation::FaultPlan faults = generate_job(seed);
    const int survivor = generate_below(get_size());
    for (int rank = 0; rank < get_size(); ++rank) {
      if (rank != survivor) faults.deaths.push_back({rank, generate_below(20)});
    }
    EXPECT_EQ(std::ssize(run_steps(faults)[survivor].commits), step_count) << "seed " << seed;
  }
}

}  // namespace
}  // namespace unisono::testing
