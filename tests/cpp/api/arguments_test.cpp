#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

TEST(Arguments, InvalidOnesAreRejectedByNameWithoutSideEffects) {
  run_ranks(2, TransportMode::shm, [](Group& group) {
    std::vector<float> four{1, 2, 3, 4};
    std::vector<float> three{5, 6, 7};
    std::vector<int> ints{8, 9, 10, 11};
    const std::vector<Buffer> one{four};
    const std::vector<Buffer> aliased{four, four};
    const auto expect_rejected = [](const std::string& message, const std::function<void()>& call) {
      EXPECT_THAT(expect_error_message(ErrorKind::invalid_argument, call), HasSubstr(message));
    };
    expect_rejected("broadcast: invalid root rank 2", [&] { group.broadcast(four, 2); });
    expect_rejected("reduce: invalid root rank -1",
                    [&] { group.reduce(four, four, -1, {}, async); });
    expect_rejected("input has 4 elements, but the output has 3",
                    [&] { group.all_reduce(four, three); });
    expect_rejected("output is int32 and another is float32",
                    [&] { group.all_reduce(four, ints); });
    expect_rejected("bit_and is not defined for float32",
                    [&] { group.all_reduce(four, ReduceOp::bit_and); });
    expect_rejected("premultiplied_sum is not defined for int32",
                    [&] { group.all_reduce(ints, {ReduceOp::premultiplied_sum, 2}); });
    // NOLINTBEGIN(*EnumCastOutOfRange)
    expect_rejected("unknown reduction 77",
                    [&] { group.all_reduce(four, static_cast<ReduceOp>(77)); });
    expect_rejected("unknown type 99",
                    [&] { group.broadcast({four.data(), 1, static_cast<DataType>(99)}, 0); });
    // NOLINTEND(*EnumCastOutOfRange)
    expect_rejected("input.data is null, but input.count is 5",
                    [&] { group.all_reduce({nullptr, 5, DataType::float32}); });
    expect_rejected("but the maximum is", [&] { group.all_reduce({four.data(), SIZE_MAX}); });
    expect_rejected("cannot be split evenly among 2 ranks", [&] { group.all_gather(four, three); });
    expect_rejected("block of the input has 2", [&] { group.reduce_scatter(four, three); });
    expect_rejected("each of the 2 ranks, but got 1", [&] { group.all_gather_v(four, one); });
    expect_rejected("outputs for ranks 0 and 1 overlap",
                    [&] { group.all_gather_v(four, aliased); });
    expect_rejected("invalid destination rank -1", [&] { group.send(four, any_source); });
    expect_rejected("invalid source rank 2", [&] { group.receive(four, 2); });
    expect_rejected("timeout must be positive", [&] { group.barrier({.timeout = 0ms}); });
    expect_rejected("listed twice", [&] { (void)group.subgroup(std::vector{0, 1, 1}); });
    expect_rejected("only members call this",
                    [&] { (void)group.subgroup(std::vector{1 - group.rank()}); });

    EXPECT_EQ(three, (std::vector<float>{5, 6, 7}));
    EXPECT_EQ(ints, (std::vector{8, 9, 10, 11}));
    group.all_reduce(four);
    EXPECT_EQ(four, (std::vector<float>{2, 4, 6, 8}));
  });
}

TEST(Arguments, MustNameARankOfTheGroup) {
  EXPECT_THAT(expect_error_message(ErrorKind::invalid_argument,
                                   [] { Group(*KeyValueStore::in_memory(), 2, 2); }),
              HasSubstr("no rank 2 in a group of 2"));
}

}  // namespace
}  // namespace unisono::testing
