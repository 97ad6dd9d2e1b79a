// API misuse causes an error, never a wrong result or memory corruption.
#include <atomic>

#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

class Misuse : public OnEachTransport {};

TEST_P(Misuse, AheadOfMustBeAFenceOfTheSameGroup) {
  std::atomic<bool> was_rejected = false;
  run(2, [&](Group& group) {
    Group other = group.subgroup(std::vector{group.rank()});
    std::array values{1, 10};
    if (group.rank() == 1) {
      ASSERT_TRUE(wait_until([&] { return was_rejected.load(); }));
    }
    const Work running = group.all_reduce({values.data(), 1}, {}, async);
    const Work other_fence = other.fence();
    for (const Work* work : {&running, &other_fence}) {
      const auto call = [&] {
        group.all_reduce({&values[1], 1}, {}, {.async = true, .ahead_of = work});
      };
      EXPECT_THAT(expect_error_message(ErrorKind::invalid_argument, call), HasSubstr("ahead_of"));
    }
    was_rejected = true;
    other_fence.lift();
    group.all_reduce({&values[1], 1});
    EXPECT_EQ(values, (std::array{2, 20}));
  });
}

TEST_P(Misuse, AnExceptionCancelsAPendingCallBeforeItsBufferIsDestroyed) {
  std::atomic<bool> has_unwound = false;
  run(2, [&](Group& group) {
    std::vector<int> data(1000, group.rank());
    if (group.rank() == 0) {
      try {
        const Work work = group.broadcast(data, 1, async);
        (void)Work(work);  // Destroys a copy.
        throw std::domain_error("expected");
      } catch (const std::domain_error&) {
        EXPECT_TRUE(group.error().has_value());
      }
      has_unwound = true;
    }
    ASSERT_TRUE(wait_until([&] { return has_unwound.load(); }));
    const auto call = [&] {
      if (group.rank() == 1) group.broadcast(data, 1);
      group.barrier();
    };
    EXPECT_THAT(expect_error_message(ErrorKind::aborted, call),
                HasSubstr("because of an exception"));
    EXPECT_EQ(data.back(), group.rank());
  });
}

TEST(SingleRankMisuse, ACallThatRacesCloseHasEndedWhenBothReturn) {
  // Runs between the call's check for a closed group and its start.
  struct ClosingStaging final : Staging {
    explicit ClosingStaging(Group& target) : group(target) {}
    void before() override {}
    void after() override {}
    [[nodiscard]] bool is_slow() const override {
      start_test_thread("closer", [this] { group.close(); }).join();
      return true;
    }
    Group& group;
  };
  Work work;
  {
    Group group(*KeyValueStore::in_memory(), 0, 1);
    work = group.barrier({.async = true, .staging = std::make_shared<ClosingStaging>(group)});
  }
  ASSERT_TRUE(work.done());
  EXPECT_THAT(expect_error_message(ErrorKind::aborted, [&] { work.wait(); }),
              HasSubstr("has been closed"));
}

TEST_P(Misuse, EveryConcurrentCloseWaitsForThePendingCalls) {
  run(2, [](Group& group) {
    if (group.rank() == 1) std::this_thread::sleep_for(100ms);
    const Work work = group.barrier(async);
    run_threads(2, [&](int /*index*/) {
      group.close();
      EXPECT_TRUE(work.done());
    });
  });
}

// Ranks 0 and 2 both send, and return. No rank continues until all have.
void broadcast_from_two_roots(Group& group) {
  Group control = group.subgroup(std::vector{0, 1, 2});
  int value = group.rank();
  group.broadcast({&value, 1}, group.rank() == 2 ? 2 : 0);
  control.barrier();
}

TEST_P(Misuse, CloseReportsAMismatchThatNoCallDetected) {
  run(3, [](Group& group) {
    broadcast_from_two_roots(group);
    EXPECT_THAT(expect_error_message(ErrorKind::mismatch, [&] { group.close(); }),
                AllOf(HasSubstr("close failed"), HasSubstr("root 0"), HasSubstr("root 2")));
    group.close();
  });
}

TEST_P(Misuse, AMismatchIsReportedForAnyTimingOfClose) {
  run(2, [](Group& world) {
    for (int round = 0; round < 100; ++round) {
      Group group = world.subgroup(std::vector{0, 1});
      int error_count = 0;
      world.barrier();
      try {
        group.broadcast({&round, 1}, group.rank());
        group.close();
      } catch (const Error&) {
        error_count = 1;
      }
      world.all_reduce({&error_count, 1});
      ASSERT_GT(error_count, 0);
    }
  });
}

TEST_P(Misuse, AMismatchThatNoCallDetectedFailsTheVote) {
  run(3, [](Group& group) {
    broadcast_from_two_roots(group);
    EXPECT_FALSE(group.agree(true));
    expect_error(ErrorKind::mismatch, [&] { group.barrier(); });
  });
}

const Scenario ignores_mismatch("ignores_mismatch", broadcast_from_two_roots);

TEST_P(Misuse, AMismatchThatOnlyADestructorDetectsFailsTheProcess) {
  for (const auto& exit : run_processes("ignores_mismatch", 3, GetParam()))
    EXPECT_EQ(exit.get_status(), 1);
}

UNISONO_ON_EACH_TRANSPORT(Misuse);

}  // namespace
}  // namespace unisono::testing
