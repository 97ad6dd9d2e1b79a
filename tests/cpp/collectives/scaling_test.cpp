// Compares the simulated costs of the algorithms in large groups with their theoretical bounds.
#include <bit>

#include "support/ranks.hpp"
#include "support/simulation.hpp"

namespace unisono::testing {
namespace {

std::vector<int> create_host_labels(std::size_t hosts, std::size_t ranks_per_host = 1) {
  std::vector<int> labels(hosts * ranks_per_host);
  for (std::size_t rank = 0; rank < labels.size(); ++rank) {
    labels[rank] = static_cast<int>(rank / ranks_per_host);
  }
  return labels;
}

std::size_t ceil_log2(std::size_t rank_count) {
  return static_cast<std::size_t>(std::bit_width(rank_count - 1));
}

/// 10% more than `passes` (p - 1) / p of the data.
std::size_t get_byte_budget(std::size_t passes, std::size_t rank_count, std::size_t bytes) {
  return 11 * passes * (rank_count - 1) * bytes / rank_count / 10;
}

Simulation::Costs measure_costs(CallKind kind, const std::vector<int>& hosts, std::size_t bytes,
                                std::size_t chunk_bytes = 0) {
  return Simulation(hosts, 1, chunk_bytes).measure_costs(kind, bytes);
}

// The parameter is the number of hosts.
class Scaling : public ::testing::TestWithParam<std::size_t> {
 protected:
  const std::size_t p = GetParam();
  const std::vector<int> hosts = create_host_labels(p);
};

// If the rank count is not a power of two, the extra ranks add one round.
TEST_P(Scaling, ASmallAllReduceTakesLogarithmicRounds) {
  const auto costs = measure_costs(CallKind::all_reduce, hosts, 64);
  EXPECT_LE(costs.rounds, ceil_log2(p) + (std::has_single_bit(p) ? 0 : 1));
  EXPECT_LE(costs.links, ceil_log2(p));
}

TEST_P(Scaling, SmallBlocksTakeLogarithmicRoundsAndMinimalBytes) {
  for (const CallKind kind : {CallKind::all_gather, CallKind::reduce_scatter}) {
    const auto costs = measure_costs(kind, hosts, 8 * p);
    EXPECT_EQ(costs.rounds, ceil_log2(p)) << get_call_name(kind);
    EXPECT_EQ(costs.network_bytes, 8 * (p - 1)) << get_call_name(kind);
    EXPECT_LE(costs.links, 2 * ceil_log2(p)) << get_call_name(kind);
  }
}

TEST_P(Scaling, AMediumAllReduceTakesLogarithmicRoundsAndMinimalBytes) {
  const auto costs = measure_costs(CallKind::all_reduce, hosts, 64 * KiB);
  EXPECT_LE(costs.rounds, 2 * ceil_log2(p));
  EXPECT_LE(costs.network_bytes, get_byte_budget(2, p, 64 * KiB));
  EXPECT_LE(costs.links, 2 * ceil_log2(p));
}

TEST_P(Scaling, TreesAreShallowWhenSmallAndNarrowWhenLarge) {
  for (const CallKind kind : {CallKind::broadcast, CallKind::reduce}) {
    const auto small_costs = measure_costs(kind, hosts, 64);
    EXPECT_LE(small_costs.rounds, ceil_log2(p)) << get_call_name(kind);
    EXPECT_LE(small_costs.links, 9U) << get_call_name(kind);
    const auto large_costs = measure_costs(kind, hosts, 40 * KiB);
    EXPECT_LE(large_costs.network_bytes, get_byte_budget(2, p, 40 * KiB)) << get_call_name(kind);
    EXPECT_LE(large_costs.links, 3U) << get_call_name(kind);
  }
}

// A small chunk size makes these sizes select the large-message algorithms.
TEST_P(Scaling, LargeCallsSendMinimalBytesToTwoNeighbours) {
  const std::size_t bytes = p * (p < 1024 ? 2 * KiB : 64);
  for (const CallKind kind :
       {CallKind::all_reduce, CallKind::all_gather, CallKind::reduce_scatter}) {
    const auto costs = measure_costs(kind, hosts, bytes, 2 * KiB);
    const std::size_t passes = kind == CallKind::all_reduce ? 2 : 1;
    EXPECT_LE(costs.network_bytes, get_byte_budget(passes, p, bytes)) << get_call_name(kind);
    EXPECT_EQ(costs.rounds, passes * (p - 1)) << get_call_name(kind);
    EXPECT_EQ(costs.links, 2U) << get_call_name(kind);
  }
}

INSTANTIATE_TEST_SUITE_P(Hosts, Scaling, ::testing::Values(24, 64, 100));
INSTANTIATE_TEST_SUITE_P(Huge, Scaling, ::testing::Values(1024));

TEST(HugeScaling, HostsOfEightRanksAddTwoRoundsAndCrossTheNetworkOnce) {
  const auto hosts = create_host_labels(128, 8);
  const auto small_costs = measure_costs(CallKind::all_reduce, hosts, 64);
  EXPECT_LE(small_costs.rounds, ceil_log2(128) + 2);
  EXPECT_LE(small_costs.links, ceil_log2(128) + 7);
  const auto large_costs = measure_costs(CallKind::all_reduce, hosts, 320 * KiB);
  EXPECT_LE(8 * large_costs.network_bytes, get_byte_budget(2, 128, 320 * KiB));
  EXPECT_LE(large_costs.links, 2 * ceil_log2(128) + 7);
}

TEST(LogRoundAlgorithms, MatchTheReferenceForAnyRankCount) {
  std::uint64_t seed = 0;
  for (const std::size_t rank_count : {17, 19, 32}) {
    for (const ReduceOp op : {ReduceOp::max, ReduceOp::average, ReduceOp::premultiplied_sum}) {
      for (const CallKind kind :
           {CallKind::all_gather, CallKind::reduce_scatter, CallKind::all_reduce}) {
        const bool is_all_reduce = kind == CallKind::all_reduce;
        if (is_all_reduce && rank_count != 17) continue;
        ++seed;
        const Case test_case{.kind = kind,
                             .type = DataType::float64,
                             .op = op,
                             .count = is_all_reduce ? 4200U : 9U,
                             .uneven = !is_all_reduce && seed % 3 == 0,
                             .in_place = seed / 2 % 2 == 0,
                             .seed = seed};
        for (const auto& outcome :
             Simulation(create_host_labels(rank_count), seed).run({test_case})) {
          ASSERT_TRUE(outcome.has_ended && !outcome.error) << test_case.describe();
          ASSERT_EQ(outcome.verification_error, "");
        }
      }
    }
  }
}

}  // namespace
}  // namespace unisono::testing
