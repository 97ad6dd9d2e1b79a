#include <atomic>
#include <cstdlib>
#include <numeric>

#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

class Failures : public OnEachTransport {
 protected:
  /// Rank 1 makes a different call. Every rank must fail, at the latest in its next call.
  static void expect_mismatch(const std::function<void(Group&, bool is_outlier)>& call,
                              const std::string& common_text, const std::string& outlier_text) {
    run(3, [&](Group& group) {
      const auto text = expect_error_message(ErrorKind::mismatch, [&] {
        call(group, group.rank() == 1);
        group.barrier();
      });
      EXPECT_THAT(text, AllOf(HasSubstr(common_text), HasSubstr(outlier_text)));
    });
  }
};

constexpr int failing_rank = 2;

const Scenario exits_mid_call("exits_mid_call", [](Group& group) {
  std::vector<float> data(1'000'000);
  const Error error = expect_error(ErrorKind::peer_lost, [&] {
    for (int round = 0; true; ++round) {
      const Work work = group.all_reduce(data, {}, async);
      if (round == 5 && group.rank() == failing_rank) std::_Exit(9);
      work.wait();
    }
  });
  EXPECT_EQ(error.rank(), failing_rank);
  EXPECT_EQ(error.operation(), "all_reduce");
  EXPECT_THAT(error.what(), AllOf(HasSubstr("failed: rank 2 (pid "), HasSubstr(") exited")));
});

TEST_P(Failures, AllRanksReportAProcessThatExitsMidCall) {
  const auto exits = run_processes("exits_mid_call", 4, GetParam());
  for (int rank = 0; rank < 4; ++rank)
    EXPECT_EQ(exits[rank].get_status(), rank == failing_rank ? 9 : 0);
}

const Scenario exits_after_last_call("exits_after_last_call", [](Group& group) {
  std::vector<int> data(400'000);
  if (group.rank() == 0) std::iota(data.begin(), data.end(), 0);
  if (group.rank() != 0) std::this_thread::sleep_for(group.rank() * 300ms);
  group.broadcast(data, 0);
  if (group.rank() == 0) std::_Exit(0);
  EXPECT_EQ(data.back(), 399'999);
});

TEST_P(Failures, AnExitAfterTheLastCallFailsNoRank) {
  for (const auto& exit : run_processes("exits_after_last_call", 3, GetParam()))
    EXPECT_FALSE(exit.has_failed());
}

TEST_P(Failures, AnEarlyCloseFailsTheCallsThatNeedThatRank) {
  for (const std::string_view call : {"all_reduce", "receive", "receive_any", "send"}) {
    run(2, [&](Group& group) {
      if (group.rank() == 1) return;
      std::vector<float> data(1'000'000);
      const auto text = expect_error_message(ErrorKind::peer_lost, [&] {
        if (call == "all_reduce") group.all_reduce(data);
        if (call.starts_with("receive")) group.receive(data, call == "receive" ? 1 : any_source);
        if (call == "send") group.send(data, 1);
      });
      EXPECT_THAT(text, HasSubstr(call == "receive_any" ? "all other ranks" : "rank 1 (pid "));
    });
  }
}

TEST_P(Failures, ATimeoutNamesTheLateRankOnEveryRank) {
  run(3, [](Group& group) {
    if (group.rank() == 2) {
      ASSERT_TRUE(wait_until([&] { return group.error().has_value(); }));
    }
    const Error error = expect_error(ErrorKind::timeout, [&] { group.barrier({.timeout = 1s}); });
    EXPECT_EQ(error.rank(), 2);
    EXPECT_EQ(error.sequence(), 1U);
    EXPECT_THAT(error.what(),
                HasSubstr("timed out after 1 s in barrier #1, waiting for rank 2 (pid"));
  });
}

TEST_P(Failures, ATimeoutReportsTheStatusOfLateRanks) {
  run(4, [](Group& group) {
    int value = 0;
    group.all_reduce({&value, 1});
    Group other = group.subgroup(std::vector{0, 1, 2, 3});
    Work other_work;
    if (group.rank() == 3) other_work = other.receive({&value, 1}, 0, 7, async);
    if (group.rank() >= 2) {
      ASSERT_TRUE(wait_until([&] { return group.error().has_value(); }));
    }
    // Rank 1 is in the barrier, so it is not late, although it cannot forward data.
    const Error error = expect_error(ErrorKind::timeout, [&] { group.barrier({.timeout = 3s}); });
    EXPECT_THAT(
        error.what(),
        AllOf(HasSubstr("waiting for ranks 2, 3;"),
              HasSubstr(" s, since all_reduce #1 (1 x int32, sum)"),
              HasSubstr("has been in receive (4 bytes from rank 0, tag 7) of another group")));
    if (group.rank() == 0) other.send({&value, 1}, 3, 7);
    other_work.wait();
  });
}

// Ranks 0 and 1 have received the failing rank's data, and wait only for rank 3.
const Scenario exits_while_waiting("exits_while_waiting", [](Group& group) {
  int value = 0;
  if (group.rank() == failing_rank) {
    group.all_reduce({&value, 1}, {}, async);
    std::this_thread::sleep_for(300ms);
    std::_Exit(9);
  }
  if (group.rank() == 3) {
    ASSERT_TRUE(wait_until([&] { return group.error().has_value(); }));
  }
  EXPECT_EQ(expect_error(ErrorKind::peer_lost, [&] { group.all_reduce({&value, 1}); }).rank(),
            failing_rank);
});

TEST_P(Failures, ALateRankDoesNotMaskAnExit) {
  const auto exits = run_processes("exits_while_waiting", 4, GetParam());
  for (int rank = 0; rank < 4; ++rank)
    EXPECT_EQ(exits[rank].get_status(), rank == failing_rank ? 9 : 0);
}

TEST_P(Failures, AReceiveTimesOut) {
  run(1, [](Group& group) {
    int value = 0;
    group.set_timeout(50ms);
    EXPECT_THAT(expect_error_message(ErrorKind::timeout,
                                     [&] { group.receive({&value, 1}, any_source, 4); }),
                HasSubstr("waiting for any rank to send 4 bytes with tag 4"));
  });
}

TEST_P(Failures, ACountMismatchReportsBothCalls) {
  for (const std::size_t outlier_count : {0, 99, 1'000'000}) {
    expect_mismatch(
        [&](Group& group, bool is_outlier) {
          std::vector<float> data(is_outlier ? outlier_count : 100);
          group.all_reduce(data);
        },
        "all_reduce #1 (100 x float32, sum)",
        "all_reduce #1 (" + std::to_string(outlier_count) + " x float32");
  }
}

TEST_P(Failures, MismatchedTypesReductionsAndOperationsAreDetected) {
  const auto make_call = [](DataType type, ReduceOp op, std::string_view name = "all_reduce") {
    return [=](Group& group, bool is_outlier) {
      std::vector<float> data(8);
      if (is_outlier && name == "broadcast") return group.broadcast(data, 0).wait();
      group.all_reduce({data.data(), 8, is_outlier ? type : DataType::float32},
                       is_outlier ? op : ReduceOp::sum);
    };
  };
  expect_mismatch(make_call(DataType::int32, ReduceOp::sum), "float32", "int32");
  expect_mismatch(make_call(DataType::float32, ReduceOp::max), "sum", "max");
  expect_mismatch(make_call(DataType::float32, ReduceOp::sum, "broadcast"), "all_reduce #1",
                  "broadcast #1");
}

TEST_P(Failures, ARootMismatchIsDetectedWhenNoRankSends) {
  run(2, [](Group& group) {
    int value = 0;
    EXPECT_THAT(expect_error_message(ErrorKind::mismatch,
                                     [&] { group.broadcast({&value, 1}, 1 - group.rank()); }),
                AllOf(HasSubstr("root 0"), HasSubstr("root 1")));
  });
}

TEST_P(Failures, ASizeMismatchOfWholeChunksIsDetected) {
  expect_mismatch(
      [](Group& group, bool is_outlier) {
        std::vector<char> block(is_outlier ? 1 << 21 : 1 << 20);
        std::vector<char> gathered(3 << 20);
        group.gather(block, gathered, 0);
      },
      "1048576 x uint8", "2097152 x uint8");
}

TEST_P(Failures, AbortWakesEveryWaiterAndDoesNotAffectOtherGroups) {
  run(3, [](Group& group) {
    Group other = group.subgroup(std::vector{0, 1, 2});
    int value = 7;
    const Work receive_work = group.receive({&value, 1}, any_source, 0, async);
    other.barrier();
    if (group.rank() == 2) group.abort();
    EXPECT_EQ(expect_error(ErrorKind::aborted, [&] { group.barrier(); }).rank(), 2);
    EXPECT_THAT(expect_error_message(ErrorKind::aborted, [&] { receive_work.wait(); }),
                HasSubstr("aborted the group"));
    other.all_reduce({&value, 1});
    EXPECT_EQ(value, 21);
  });
}

TEST_P(Failures, LinksSurviveAnAbortInTheMiddleOfATransfer) {
  run(2, [](Group& group) {
    for (int round = 0; round < 20; ++round) {
      Group aborted_group = group.subgroup(std::vector{0, 1});
      std::vector<int> data(2'000'000, 1);
      std::jthread aborter = start_test_thread("aborter", [&] {
        std::this_thread::sleep_for(round * 100us);
        if (group.rank() == round % 2) aborted_group.abort();
      });
      expect_error(ErrorKind::aborted, [&] {
        while (true)
          round % 3 == 0 ? aborted_group.broadcast(data, 0) : aborted_group.all_reduce(data);
      });
      std::ranges::fill(data, round);
      aborter.join();
      group.all_reduce(data);
      ASSERT_EQ(std::ranges::count(data, 2 * round), std::ssize(data));
    }
  });
}

TEST(Interrupts, FailABlockingCallOnAllRanks) {
  const auto store = KeyValueStore::in_memory();
  std::atomic<bool> is_interrupted = false;
  run_threads(2, [&](int rank) {
    const auto check = [&] {
      if (rank == 0 && is_interrupted.exchange(false)) throw std::domain_error("Ctrl-C");
    };
    Group group(*store, rank, 2, {.timeout = test_timeout, .check_interrupt = check});
    int value = 0;
    if (rank == 0) {
      is_interrupted = true;
      EXPECT_THROW(group.barrier(), std::domain_error);
    } else {
      EXPECT_THAT(expect_error_message(ErrorKind::aborted, [&] { group.receive({&value, 1}, 0); }),
                  HasSubstr("was interrupted"));
    }
  });
}

TEST_P(Failures, AClosedGroupRejectsCalls) {
  run(2, [](Group& group) {
    int value = 0;
    const Work receive_work = group.receive({&value, 1}, group.rank(), 0, async);
    group.close();
    group.close();
    EXPECT_THAT(expect_error_message(ErrorKind::aborted, [&] { receive_work.wait(); }),
                HasSubstr("has been closed"));
    EXPECT_THAT(expect_error_message(ErrorKind::aborted, [&] { group.barrier(async); }),
                HasSubstr("has been closed"));
  });
}

UNISONO_ON_EACH_TRANSPORT(Failures);

}  // namespace
}  // namespace unisono::testing
