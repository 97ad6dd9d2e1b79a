#include <atomic>
#include <iostream>
#include <numeric>

#include "support/collective_checker.hpp"
#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

class EveryOperation : public ::testing::TestWithParam<std::tuple<TransportMode, int>> {};

TEST_P(EveryOperation, MatchesTheReference) {
  const auto [mode, size] = GetParam();
  std::string transport = size == 1 ? "none" : get_mode_name(mode);
  if (mode == TransportMode::mixed) transport = "shm+tcp";
  run_ranks(size, mode, [&, ranks = size](Group& group) {
    EXPECT_EQ(group.transport(), transport);
    run_all_cases(group, 16, 3 * MiB / static_cast<std::size_t>(ranks));
  });
}

std::string get_test_name(const ::testing::TestParamInfo<EveryOperation::ParamType>& instance) {
  return get_mode_name(std::get<0>(instance.param)) + std::to_string(std::get<1>(instance.param));
}

INSTANTIATE_TEST_SUITE_P(Plain, EveryOperation,
                         ::testing::Combine(::testing::Values(TransportMode::shm,
                                                              TransportMode::tcp),
                                            ::testing::Range(1, 9)),
                         get_test_name);
INSTANTIATE_TEST_SUITE_P(Both, EveryOperation,
                         ::testing::Combine(::testing::Values(TransportMode::mixed),
                                            ::testing::Values(3, 6)),
                         get_test_name);

// Only with two ranks does every collective that exchanges data use pair slots.
TEST(TwoLocalRanks, MatchTheReferenceOverManyChunks) {
  run_ranks(2, TransportMode::shm, [](Group& group) { run_all_cases(group, 120, MiB); });
}

// Uses data whose sums depend on the reduction order.
void expect_identical_bits(Group& group) {
  for (const DataType type : list_data_types()) {
    for (const ReduceOp op : list_reductions(type)) {
      for (const std::size_t count : {999, op == ReduceOp::sum ? 150'001 : 0}) {
        const Data input = generate_data(type, count, group.rank(), Values::any);
        Data result(input.size());
        Data repeated(input.size());
        group.all_reduce({input.data(), count, type}, {result.data(), count, type}, {op, 0.3});
        group.all_reduce({input.data(), count, type}, {repeated.data(), count, type}, {op, 0.3});
        EXPECT_TRUE(result == repeated) << "differs from run to run";
        group.broadcast(repeated, 0);
        EXPECT_TRUE(result == repeated) << unisono::name_of(type) << ' ' << unisono::name_of(op);
      }
    }
  }
}

const Scenario all_collectives("everything", [](Group& group) {
  run_all_cases(group, 30, 3 * MiB);
  expect_identical_bits(group);
  if (group.rank() == 0) std::cout << "passed over " << group.transport() << '\n';
});

TEST(Processes, WorkBetweenProcessesOverBothTransportsAtOnce) {
  for (const auto& exit : run_processes("everything", 3, TransportMode::mixed))
    EXPECT_FALSE(exit.has_failed());
}

class Collectives : public OnEachTransport {};

TEST_P(Collectives, AcceptArbitraryOverlapOfInputAndOutput) {
  constexpr std::size_t count = 100'000;
  run(3, [](Group& group) {
    std::vector<int> memory(3 * count + 1);
    std::iota(memory.begin(), memory.end(), group.rank());
    group.all_reduce({memory.data(), 3 * count}, {memory.data() + 1, 3 * count});
    for (std::size_t i = 0; i < 3 * count; ++i)
      ASSERT_EQ(memory[i + 1], 3 * static_cast<int>(i) + 3);

    std::iota(memory.begin(), memory.end(), group.rank());
    group.reduce_scatter({memory.data(), 3 * count}, {memory.data(), count});
    for (std::size_t i = 0; i < count; ++i) {
      ASSERT_EQ(memory[i], 3 * static_cast<int>(group.rank() * count + i) + 3);
    }
  });
}

TEST_P(Collectives, BarrierBlocksUntilAllRanksArrive) {
  std::atomic<int> arrived = 0;
  run(10, [&](Group& group) {
    for (int round = 1; round <= 10; ++round) {
      if (group.rank() == round - 1) std::this_thread::sleep_for(5ms);
      ++arrived;
      group.barrier();
      EXPECT_GE(arrived, 10 * round);
    }
  });
}

TEST_P(Collectives, AllGatherMatchesAllGatherVWithEqualBlocks) {
  run(2, [](Group& group) {
    const std::vector<int> input{group.rank() + 5};
    std::vector<int> output(2);
    if (group.rank() == 0) {
      group.all_gather(input, output);
    } else {
      group.all_gather_v(input, std::vector<Buffer>{{output.data(), 1}, {&output[1], 1}});
    }
    EXPECT_EQ(output, (std::vector{5, 6}));
  });
}

class Huge : public OnEachTransport {};

TEST_P(Huge, BuffersMayExceedFourGibibytes) {
  constexpr std::size_t bytes = (std::size_t{4} << 30) + 12'344;
  constexpr std::size_t word_count = bytes / 8;
  run(2, [](Group& group) {
    const auto data = std::make_unique_for_overwrite<std::uint64_t[]>(word_count);
    for (std::size_t i = 0; i < word_count; ++i) data[i] = i << (group.rank() * 32);
    const Buffer buffer(data.get(), bytes, DataType::uint8);
    const auto count_mismatches = [&] {
      std::size_t count = 0;
      for (std::size_t i = 0; i < word_count; ++i) count += data[i] != (i | i << 32) ? 1 : 0;
      return count;
    };
    group.all_reduce(buffer, ReduceOp::bit_or);
    EXPECT_EQ(count_mismatches(), 0U);
    if (group.rank() == 0) {
      group.send(buffer, 1);
    } else {
      std::fill_n(data.get(), word_count, 0);
      group.receive(buffer, 0);
      EXPECT_EQ(count_mismatches(), 0U);
    }
  });
}

UNISONO_ON_EACH_TRANSPORT(Collectives);
UNISONO_ON_EACH_TRANSPORT(Huge);

}  // namespace
}  // namespace unisono::testing
