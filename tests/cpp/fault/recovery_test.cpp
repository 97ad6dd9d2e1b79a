#include <atomic>
#include <cstdlib>

#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

using ::testing::ElementsAre;

class Recovery : public OnEachTransport {};

int reduce_sum(Group& group, int value) {
  std::vector<int> data(100'000, value);
  group.all_reduce(data);
  EXPECT_EQ(std::ranges::count(data, data[0]), std::ssize(data));
  return data[0];
}

// Rank 0 exits in a step, and rank 1, the next leader, before shrink(). Later all but rank 3 exit.
const Scenario shrinks_to_one("shrinks_to_one", [](Group& group) {
  const int initial_rank = group.rank();
  std::vector<int> sums;
  while (sums.size() < 9) {
    if ((initial_rank == 0 && sums.size() == 3) || (initial_rank != 3 && sums.size() == 6))
      std::_Exit(9);
    std::optional<int> sum;
    try {
      sum = reduce_sum(group, 1 << initial_rank);
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::peer_lost);
    }
    if (group.agree(sum.has_value())) {
      sums.push_back(sum.value_or(-1));
    } else {
      if (initial_rank == 1) std::_Exit(9);
      group = group.shrink();
    }
  }
  EXPECT_THAT(sums, ElementsAre(31, 31, 31, 28, 28, 28, 8, 8, 8));
});

TEST_P(Recovery, SurvivorsContinueWhicheverRankExits) {
  const auto exits = run_processes("shrinks_to_one", 5, GetParam());
  for (int rank = 0; rank < 5; ++rank) EXPECT_EQ(exits[rank].get_status(), rank == 3 ? 0 : 9);
}

TEST_P(Recovery, AVoteIsTrueOnlyIfEveryRankPassesTrue) {
  run(4, [](Group& group) {
    for (int false_voter = 0; false_voter < 40; ++false_voter) {
      EXPECT_EQ(group.agree(group.rank() != false_voter % 8), false_voter % 8 >= 4);
    }
    EXPECT_EQ(reduce_sum(group, 1), 4);
  });
}

TEST_P(Recovery, ShrinkRecreatesAnAbortedGroupWithAllItsRanks) {
  run(3, [](Group& group) {
    if (group.rank() == 1) group.abort();
    expect_error(ErrorKind::aborted, [&] { group.barrier(); });
    Group shrunk = group.shrink();
    EXPECT_THAT(shrunk.parent_ranks(), ElementsAre(0, 1, 2));
    EXPECT_EQ(reduce_sum(shrunk, group.rank()), 3);
  });
}

TEST_P(Recovery, RanksMayShrinkWhileOthersOnlyVote) {
  run(3, [](Group& group) {
    if (group.rank() != 2) {
      EXPECT_FALSE(group.agree(true));
    }
    Group shrunk = group.shrink();
    EXPECT_EQ(reduce_sum(shrunk, 1), 3);
    EXPECT_THAT(expect_error_message(ErrorKind::aborted, [&] { group.barrier(); }),
                HasSubstr("shrunk"));
  });
}

TEST_P(Recovery, AVoteInPlaceOfACollectiveIsAMismatch) {
  run(2, [](Group& group) {
    if (group.rank() == 0) {
      EXPECT_THAT(expect_error_message(ErrorKind::mismatch, [&] { group.barrier(); }),
                  HasSubstr("agree #1"));
    }
    EXPECT_FALSE(group.agree(false));
  });
}

// Rank 1 may receive both decisions in one poll.
TEST_P(Recovery, ARankExcludedByTheNextVoteGetsThePreviousDecision) {
  run(3, [](Group& group) {
    for (int round = 0; round < 300; ++round) {
      Group subgroup = group.subgroup(std::vector{0, 1, 2});
      EXPECT_NO_THROW(EXPECT_TRUE(subgroup.agree(true)));
      if (group.rank() != 1) (void)subgroup.shrink({.without = {1}});
      group.barrier();
    }
  });
}

TEST_P(Recovery, ARankThatVotesTooLateGetsAnExclusionError) {
  std::atomic<int> continued_count = 0;
  std::atomic<int> ready_count = 0;
  run(3, [&](Group& group) {
    if (group.rank() == 0) {
      ASSERT_TRUE(wait_until([&] { return continued_count == 2; }));
      EXPECT_THAT(expect_error_message(ErrorKind::aborted, [&] { (void)group.shrink(); }),
                  HasSubstr("the others have continued without rank 0"));
      return;
    }
    ++ready_count;
    ASSERT_TRUE(wait_until([&] { return ready_count == 2; }));
    group.abort();
    Group shrunk = group.shrink({.timeout = 2s});
    group.close();
    EXPECT_THAT(shrunk.parent_ranks(), ElementsAre(1, 2));
    EXPECT_EQ(reduce_sum(shrunk, group.rank()), 3);
    ++continued_count;
  });
}

TEST_P(Recovery, AMinorityFailsUnlessAllowMinorityIsSet) {
  for (const bool is_allowed : {false, true}) {
    std::atomic<bool> is_finished = false;
    run(2, [&](Group& group) {
      if (group.rank() == 0) {
        ASSERT_TRUE(wait_until([&] { return is_finished.load(); }));
        return;
      }
      const auto shrink = [&] {
        EXPECT_EQ(group.shrink({.timeout = 100ms, .allow_minority = is_allowed}).size(), 1);
      };
      if (is_allowed) {
        shrink();
      } else {
        EXPECT_THAT(expect_error_message(ErrorKind::peer_lost, shrink),
                    HasSubstr("is in a minority: rank 0"));
      }
      is_finished = true;
    });
  }
}

TEST_P(Recovery, ExcludedRanksNeedNotVote) {
  run(4, [](Group& group) {
    if (group.rank() < 3) {
      EXPECT_THAT(expect_error_message(ErrorKind::invalid_argument,
                                       [&] { (void)group.shrink({.without = {0, 1, 2}}); }),
                  HasSubstr("only the others call this"));
      ASSERT_TRUE(wait_until([&] { return group.error().has_value(); }));
      return;
    }
    expect_error(ErrorKind::invalid_argument, [&] { (void)group.shrink({.without = {4}}); });
    EXPECT_THAT(group.shrink({.without = {0, 1, 2}}).parent_ranks(), ElementsAre(3));
  });
}

TEST_P(Recovery, AbortEndsAVote) {
  std::atomic<bool> is_finished = false;
  run(2, [&](Group& group) {
    std::jthread aborter = start_test_thread("aborter", [&] {
      wait_until([&] {
        if (group.rank() == 0) group.abort();
        return is_finished.load();
      });
    });
    if (group.rank() == 0) {
      expect_error(ErrorKind::aborted, [&] { group.agree(true); });
      is_finished = true;
    }
    aborter.join();
  });
}

TEST(Growing, AdmitsWaitingProcessesAndSkipsThoseThatTimedOut) {
  const auto store = KeyValueStore::in_memory();
  EXPECT_THAT(
      expect_error_message(ErrorKind::timeout, [&] { Group::join(*store, {.timeout = 30ms}); }),
      HasSubstr("waiting for a group to call grow()"));
  std::atomic<bool> has_grown_once = false;
  run_threads(5, [&](int index) {
    const Options options{.timeout = test_timeout};
    ASSERT_TRUE(index < 2 || wait_until([&] { return has_grown_once.load(); }));
    Group group = index < 2 ? Group(*store, index, 2, options) : Group::join(*store, options);
    if (index < 2) {
      EXPECT_EQ(group.grow(*store).size(), 2);
      has_grown_once = true;
      Group grown = group.grow(*store, 2);
      EXPECT_EQ(grown.rank(), index);
      EXPECT_THAT(grown.parent_ranks(), ElementsAre(0, 1, -1, -1));
      EXPECT_EQ(reduce_sum(group, 1), 2);
      group = std::move(grown);
    }
    while (group.size() < 5) group = group.grow(*store);
    EXPECT_EQ(group.transport(), "shm");
    EXPECT_EQ(reduce_sum(group, 1 << index), 31);
  });
}

TEST(Growing, LeavesTheGroupUsableIfNoProcessJoins) {
  const auto store = KeyValueStore::in_memory();
  run_ranks(2, TransportMode::shm, [&](Group& group) {
    if (group.rank() == 0) {
      std::this_thread::sleep_for(100ms);
      group.set_timeout(2s);
    }
    expect_error(ErrorKind::timeout, [&] { (void)group.grow(*store, 1); });
    group.set_timeout(test_timeout);
    EXPECT_EQ(reduce_sum(group, 1), 2);
  });
}

UNISONO_ON_EACH_TRANSPORT(Recovery);

}  // namespace
}  // namespace unisono::testing
