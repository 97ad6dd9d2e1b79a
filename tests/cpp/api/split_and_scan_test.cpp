// CollectiveChecker verifies the results of scans and of reductions with location for all types.
#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

class SplitAndScan : public OnEachTransport {
 protected:
  /// Both ranks make `call`. At least one must report a mismatch, no later than close().
  static void expect_mismatch(const std::function<void(Group&)>& call, const char* first_text,
                              const char* second_text) {
    std::atomic<int> error_count = 0;
    run(2, [&](Group& group) {
      try {
        call(group);
        group.close();
      } catch (const Error& error) {
        ++error_count;
        EXPECT_EQ(error.kind(), ErrorKind::mismatch);
        EXPECT_THAT(error.what(), AllOf(HasSubstr(first_text), HasSubstr(second_text)));
      }
    });
    EXPECT_GT(error_count, 0) << first_text;
  }
};

TEST_P(SplitAndScan, SplitOrdersByKeyAndThenByRank) {
  run(6, [](Group& group) {
    const int rank = group.rank();
    for (int round = 0; round < 2; ++round) {
      auto part = group.split(rank == 5 ? std::nullopt : std::optional(rank % 2 - 1), -(rank / 3));
      ASSERT_EQ(part.has_value(), rank != 5);
      if (!part) continue;
      std::vector<int> members(static_cast<std::size_t>(part->size()));
      part->all_gather({&rank, 1}, members);
      EXPECT_EQ(members, rank % 2 == 0 ? (std::vector{4, 0, 2}) : (std::vector{3, 1}));
      EXPECT_EQ(members, part->parent_ranks());
    }
  });
}

TEST_P(SplitAndScan, LocatedValuesConvertToBuffers) {
  run(3, [](Group& group) {
    const int rank = group.rank();
    std::vector<Located<double>> data{{rank == 0 ? 2.0 : 1.0, 10 - rank}, {-1.0 * rank, rank}};
    group.all_reduce(data, ReduceOp::min);
    EXPECT_EQ(data, (std::vector<Located<double>>{{1.0, 8}, {-2.0, 2}}));
    expect_error(ErrorKind::invalid_argument, [&] { group.all_reduce(data); });
    std::array value{1.0};
    expect_error(ErrorKind::invalid_argument, [&] { group.scan(value, value, ReduceOp::average); });
  });
}

TEST_P(SplitAndScan, MismatchedCallsAreReported) {
  expect_mismatch(
      [](Group& group) {
        std::array value{1};
        group.rank() == 0 ? group.scan(value, value) : group.exclusive_scan(value, value);
      },
      ": scan #1 (1 x int32, sum)", "exclusive_scan #1");
  // Neither rank receives.
  expect_mismatch(
      [](Group& group) {
        std::array value{1};
        group.rank() == 0 ? group.scan(value, value) : group.broadcast(value, 1);
      },
      "scan #1", "broadcast #1");
  expect_mismatch(
      [](Group& group) {
        std::array<std::int64_t, 4> values{};
        if (group.rank() == 0) return void(group.split(0));
        group.all_gather({&values[2], 2}, values);
      },
      "(of split)", "2 x int64");
  expect_mismatch(
      [](Group& group) {
        std::array<std::byte, 4> bytes{};
        group.all_to_all(bytes, bytes, {.format = 0xabcd0U + group.rank()});
      },
      "element format abcd0", "element format abcd1");
}

UNISONO_ON_EACH_TRANSPORT(SplitAndScan);

}  // namespace
}  // namespace unisono::testing
