#include "support/simulation.hpp"

#include <numeric>

#include "collectives/selection.hpp"
#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

std::vector<int> make_hosts(int ranks, int ranks_per_host) {
  std::vector<int> hosts(static_cast<std::size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank) hosts[rank] = rank / ranks_per_host;
  return hosts;
}

// One host, one rank per host, two ranks per host, or a random placement.
std::vector<int> make_random_hosts(std::uint64_t seed, int max_rank_count) {
  std::mt19937_64 random(seed);
  const int ranks = 2 + static_cast<int>(random() % (max_rank_count - 1));
  const auto shape = seed % 4;
  auto hosts = make_hosts(ranks, std::array{ranks, 1, 2, 1}[shape]);
  if (shape == 3) {
    for (int& host : hosts) host = static_cast<int>(random() % (ranks / 2 + 1));
  }
  return hosts;
}

void expect_success(const std::vector<Simulation::Outcome>& outcomes, const Case& test_case) {
  for (const auto& outcome : outcomes) {
    ASSERT_TRUE(outcome.has_ended)
        << test_case.describe() << " hangs on " << outcomes.size() << " ranks";
    ASSERT_FALSE(outcome.error) << test_case.describe() << ": " << outcome.error->what();
    ASSERT_EQ(outcome.verification_error, "");
  }
}

TEST(Simulated, EveryAlgorithmIsCorrectUnderAnySchedule) {
  for (std::uint64_t seed = 0; seed < 400 && !HasFailure(); ++seed) {
    const auto hosts = make_random_hosts(seed, seed % 8 < 4 ? 9 : 36);
    Case test_case = Case::create_random(seed, static_cast<int>(hosts.size()), 12 * KiB);
    if (test_case.kind == CallKind::all_reduce && seed % 5 == 0) {
      test_case.type = is_floating(test_case.type) ? DataType::float64 : DataType::int64;
      test_case.count = 4100 + seed;  // Above the threshold of the large-message algorithms.
    }
    expect_success(Simulation(hosts, seed, 512).run({test_case}), test_case);
  }
}

TEST(Simulated, ADeathAtAnyStepLeavesEachRankTheCorrectResultOrAnError) {
  for (std::uint64_t seed = 0; seed < get_seed_count(400) && !HasFailure(); ++seed) {
    const auto hosts = make_random_hosts(seed, seed % 8 < 6 ? 6 : 19);
    const Case test_case = Case::create_random(seed, static_cast<int>(hosts.size()), 2 * KiB);
    const int killed_rank = static_cast<int>(seed / 4 % hosts.size());
    Simulation baseline(hosts, seed, 256);
    expect_success(baseline.run({test_case}), test_case);
    for (int turn = 0; turn <= baseline.get_turn_count(killed_rank); ++turn) {
      const auto outcomes = Simulation(hosts, seed, 256).run({test_case}, {{killed_rank, turn}});
      for (int rank = 0; rank < std::ssize(hosts); ++rank) {
        if (rank == killed_rank) continue;
        ASSERT_TRUE(outcomes[rank].has_ended)
            << test_case.describe() << " hangs after turn " << turn;
        EXPECT_EQ(outcomes[rank].verification_error, "");
        EXPECT_TRUE(!outcomes[rank].error || outcomes[rank].error->rank() == killed_rank);
      }
    }
  }
}

// Large enough for zero copy. Some cases have several blocks in each shard.
Case make_zero_copy_case(std::uint64_t seed, int rank_count) {
  using enum CallKind;
  const CallKind kind =
      std::array{all_reduce, reduce_scatter, all_reduce, all_gather, broadcast}[seed % 5];
  std::size_t bytes =
      seed % 8 == 7 ? BufferExporter::max_write_bytes * rank_count : selection::min_zero_copy_bytes;
  if (kind == broadcast) bytes = std::max(bytes, selection::min_zero_copy_broadcast_bytes);
  const bool is_split = kind == reduce_scatter || kind == all_gather;
  return {.kind = kind,
          .type = DataType::int64,
          .op = seed % 3 == 0 && is_reduction(kind) ? ReduceOp::max : ReduceOp::sum,
          .count = bytes / 8 / (is_split ? rank_count : 1) + 1 + seed,
          .in_place = seed / 2 % 2 == 0,
          .seed = seed};
}

std::size_t get_expected_import_bytes(const Case& test_case, int rank_count, int ordinary_rank) {
  const std::size_t bytes = 8 * test_case.count;
  if (test_case.kind == CallKind::broadcast)
    return ordinary_rank == test_case.root ? 0 : bytes * (rank_count - (ordinary_rank < 0 ? 1 : 2));
  // Each input byte is read from every other rank, and all_reduce also returns it to them.
  const std::size_t pass_count = test_case.kind == CallKind::all_reduce ? 2 : rank_count;
  return ordinary_rank < 0 ? pass_count * (rank_count - 1) * bytes : 0;
}

TEST(SimulatedZeroCopy, IsUsedOnlyIfTheRanksExport) {
  for (std::uint64_t seed = 0; seed < 30 && !HasFailure(); ++seed) {
    const int rank_count = 2 + static_cast<int>(seed % 7 % 4);
    const Case test_case = make_zero_copy_case(seed, rank_count);
    for (const int ordinary_rank : {-1, static_cast<int>(seed % rank_count)}) {
      Simulation simulation(make_hosts(rank_count, rank_count), seed);
      if (seed % 5 == 2) simulation.forbid_export_writes();
      for (int rank = 0; rank < rank_count; ++rank) {
        if (rank != ordinary_rank) simulation.enable_zero_copy(rank);
      }
      expect_success(simulation.run({test_case}), test_case);
      EXPECT_EQ(simulation.get_imported_bytes(),
                get_expected_import_bytes(test_case, rank_count, ordinary_rank))
          << test_case.describe();
    }
  }
}

TEST(SimulatedZeroCopy, ADeathAtAnyStepLeavesEachRankTheCorrectResultOrAnError) {
  constexpr int rank_count = 3;
  for (std::uint64_t seed = 0; seed < 10 && !HasFailure(); ++seed) {
    const Case test_case = make_zero_copy_case(seed, rank_count);
    const int killed_rank = static_cast<int>(seed / 2 % rank_count);
    for (int turn = 0; turn < 8; ++turn) {
      Simulation simulation(make_hosts(rank_count, rank_count), seed);
      if (seed % 5 == 2) simulation.forbid_export_writes();
      for (int rank = 0; rank < rank_count; ++rank) simulation.enable_zero_copy(rank);
      const auto outcomes = simulation.run({test_case}, {{killed_rank, turn}});
      for (int rank = 0; rank < rank_count; ++rank) {
        if (rank == killed_rank) continue;
        ASSERT_TRUE(outcomes[rank].has_ended)
            << test_case.describe() << " hangs after turn " << turn;
        EXPECT_EQ(outcomes[rank].verification_error, "");
        EXPECT_TRUE(!outcomes[rank].error || outcomes[rank].error->rank() == killed_rank);
      }
    }
  }
}

class SimulatedRecovery : public ::testing::Test {
 protected:
  void generate_job(std::uint64_t new_seed) {
    seed = new_seed;
    random.seed(seed);
    hosts = make_random_hosts(seed, seed % 16 == 0 ? 19 : 7);
    test_case = Case::create_random(seed, get_size(), KiB);
  }
  [[nodiscard]] int get_size() const { return static_cast<int>(hosts.size()); }
  int draw_below(int bound) { return static_cast<int>(random() % bound); }

  /// Checks the invariants that hold under any faults.
  std::vector<Simulation::Recovery> recover(const Simulation::FaultPlan& faults) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    auto ranks = Simulation(hosts, seed, 256).recover(test_case, faults);
    std::array<std::optional<Decision>, 2> expected_decisions;
    for (int rank = 0; rank < get_size(); ++rank) {
      EXPECT_TRUE(ranks[rank].has_exited || ranks[rank].ended_vote_count == 2) << rank << " hangs";
      EXPECT_EQ(ranks[rank].outcome.verification_error, "");
      for (std::size_t vote = 0; vote < expected_decisions.size(); ++vote) {
        const auto& decision = ranks[rank].decisions[vote];
        if (!decision) continue;
        EXPECT_FALSE(decision->missing.contains(rank));
        EXPECT_TRUE(*decision == expected_decisions[vote].value_or(*decision))
            << rank << " differs";
        expected_decisions[vote] = decision;
      }
    }
    for (int rank = 0; rank < get_size() && expected_decisions[0] && expected_decisions[0]->ok;
         ++rank) {
      const auto& outcome = ranks[rank].outcome;
      EXPECT_TRUE(expected_decisions[0]->missing.contains(rank) ||
                  (outcome.has_ended && !outcome.error));
    }
    return ranks;
  }

  void expect_live_ranks_to_recover(const Simulation::FaultPlan& faults) {
    for (const auto& rank : recover(faults)) {
      EXPECT_TRUE(rank.has_exited || rank.decisions[1]) << "seed " << seed;
    }
  }

  std::uint64_t seed = 0;
  std::mt19937_64 random;
  std::vector<int> hosts;
  Case test_case;
};

TEST_F(SimulatedRecovery, SurvivesADeathAtEveryStepOfTheVotes) {
  for (std::uint64_t next_seed = 0; next_seed < get_seed_count(200) && !HasFailure(); ++next_seed) {
    generate_job(next_seed);
    const int killed_rank = next_seed % 2 == 0 ? 0 : draw_below(get_size());
    Simulation baseline(hosts, seed, 256);
    baseline.recover(test_case, {});
    for (int turn = 0; turn <= baseline.get_turn_count(killed_rank); ++turn) {
      expect_live_ranks_to_recover({.deaths = {{killed_rank, turn}}});
    }
  }
}

TEST_F(SimulatedRecovery, SurvivesTheDeathOfOneLeaderAfterAnother) {
  for (std::uint64_t next_seed = 0; next_seed < get_seed_count(1000) && !HasFailure();
       ++next_seed) {
    generate_job(next_seed);
    Simulation::FaultPlan faults;
    for (int rank = 0; rank < get_size(); ++rank) {
      if (draw_below(rank + 2) < 2) faults.deaths.push_back({rank, draw_below(25)});
    }
    expect_live_ranks_to_recover(faults);
  }
}

TEST_F(SimulatedRecovery, ContinuesOnTheMajoritySideOfAPartition) {
  for (std::uint64_t next_seed = 0; next_seed < get_seed_count(500) && !HasFailure(); ++next_seed) {
    generate_job(next_seed);
    std::array<std::vector<int>, 2> sides{{{0}, {}}};
    for (int rank = 1; rank < get_size(); ++rank) sides[draw_below(2)].push_back(rank);
    Simulation::FaultPlan faults{.cut_round = draw_below(40)};
    for (const int a : sides[0]) {
      for (const int b : sides[1]) faults.cuts.emplace_back(a, b);
    }
    const auto ranks = recover(faults);
    for (const int rank : sides[sides[1].size() > sides[0].size() ? 1 : 0]) {
      EXPECT_TRUE(ranks[rank].decisions[1]) << "seed " << seed;
    }
  }
}

TEST_F(SimulatedRecovery, ContinuesWithoutAStoppedRank) {
  for (std::uint64_t next_seed = 0; next_seed < get_seed_count(1000) && !HasFailure();
       ++next_seed) {
    generate_job(next_seed);
    const int stopped_rank = get_size() == 2 ? 1 : draw_below(get_size());
    const auto ranks = recover({.stop = {{stopped_rank, draw_below(25)}}});
    for (int rank = 0; rank < get_size(); ++rank) {
      EXPECT_TRUE(rank == stopped_rank || ranks[rank].decisions[1]) << "seed " << seed;
    }
  }
}

TEST_F(SimulatedRecovery, NeverReachesTwoDecisionsUnderFalseSuspicion) {
  int decided_count = 0;
  for (std::uint64_t next_seed = 0; next_seed < get_seed_count(1000) && !HasFailure();
       ++next_seed) {
    generate_job(next_seed);
    Simulation::FaultPlan faults{.cut_round = draw_below(40),
                                 .has_random_timeouts = next_seed % 2 == 0};
    for (int cuts = draw_below(get_size()); cuts > 0; --cuts) {
      faults.cuts.emplace_back(draw_below(get_size()), draw_below(get_size()));
    }
    const auto ranks = recover(faults);
    decided_count +=
        std::ranges::any_of(ranks, [](const auto& rank) { return rank.decisions[1].has_value(); });
  }
  EXPECT_GT(decided_count, 500);
}

TEST(Simulated, MismatchedCallsNeverHang) {
  for (std::uint64_t seed = 0; seed < 300 && !HasFailure(); ++seed) {
    const auto hosts = make_random_hosts(seed, 20);
    const auto ranks = static_cast<int>(hosts.size());
    std::vector<Case> cases(hosts.size(), Case::create_random(seed, ranks, 2 * KiB));
    cases[seed % hosts.size()] = Case::create_random(~seed, ranks, 2 * KiB);
    for (const auto& outcome : Simulation(hosts, seed, 256).run(cases)) {
      ASSERT_TRUE(outcome.has_ended)
          << cases[0].describe() << " beside " << cases[seed % hosts.size()].describe();
      EXPECT_EQ(outcome.verification_error, "");
      EXPECT_TRUE(!outcome.error || outcome.error->kind() == ErrorKind::mismatch);
    }
  }
}

TEST(Simulated, ASmallAllReduceTakesLogarithmicRoundsAndLinks) {
  const Case test_case{.type = DataType::int32, .count = 4};
  Simulation simulation(make_hosts(1024, 1), 1);
  expect_success(simulation.run({test_case}), test_case);
  EXPECT_EQ(simulation.get_costs().rounds, 10U);
  EXPECT_EQ(simulation.get_costs().links, 10U);
}

TEST(Simulated, ALargeAllReduceSendsAHostsDataOverTheNetworkOnce) {
  const Case test_case{.type = DataType::int64, .op = ReduceOp::bit_xor, .count = 20'480};
  for (const auto& [hosts, ranks_per_host] : {std::pair{2, 2}, {5, 1}, {20, 1}, {4, 4}}) {
    Simulation simulation(make_hosts(hosts * ranks_per_host, ranks_per_host), 1);
    expect_success(simulation.run({test_case}), test_case);
    const std::size_t bytes = 8 * test_case.count;
    EXPECT_EQ(simulation.get_costs().network_bytes * ranks_per_host,
              2 * bytes * (hosts - 1) / hosts);
  }
}

}  // namespace
}  // namespace unisono::testing
