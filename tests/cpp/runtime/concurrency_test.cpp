#include <atomic>
#include <future>
#include <numeric>

#include "support/collective_checker.hpp"
#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

class Concurrency : public OnEachTransport {};

TEST_P(Concurrency, WorkFinishesWithoutBeingWaitedFor) {
  run(2, [](Group& group) {
    std::vector<int> data(1'000'000, group.rank() + 1);
    const Work work = group.all_reduce(data, {}, async);
    ASSERT_TRUE(wait_until([&] { return work.done(); }));
    EXPECT_EQ(data.back(), 3);
  });
}

TEST_P(Concurrency, AWaitThatTimesOutLeavesTheOperationRunning) {
  std::atomic<bool> has_timed_out = false;
  run(2, [&](Group& group) {
    if (group.rank() == 1) {
      ASSERT_TRUE(wait_until([&] { return has_timed_out.load(); }));
    }
    const Work work = group.barrier(async);
    if (group.rank() == 0) {
      EXPECT_FALSE(work.wait_for(30ms));
      has_timed_out = true;
    }
    EXPECT_TRUE(work.wait_for(test_timeout));
  });
}

TEST_P(Concurrency, CallbacksMayWaitForOtherCallbacks) {
  constexpr int depth = 7;  // Exceeds the CallbackPool's soft limit on workers.
  run(2, [](Group& group) {
    int value = 1;
    std::array<std::promise<void>, depth> returned;
    const std::function<void(int)> run_level = [&](int level) {
      if (level == depth) return;
      auto future = returned[level].get_future();
      if (group.rank() == level % 2) std::this_thread::sleep_for(10ms);
      group.all_reduce({&value, 1}, {}, async).then([&, level](const std::exception_ptr& error) {
        EXPECT_FALSE(error);
        run_level(level + 1);
        returned[level].set_value();
      });
      future.wait();
    };
    run_level(0);
    EXPECT_EQ(value, 1 << depth);
    group.close();
  });
}

TEST_P(Concurrency, ACallbackMayDestroyTheLastGroup) {
  run(2, [](Group& group) {
    if (group.rank() == 1) std::this_thread::sleep_for(50ms);
    const auto owner = std::make_shared<std::optional<Group>>(std::move(group));
    const auto destroyed = std::make_shared<std::atomic<bool>>(false);
    const Work work = (*owner)->barrier(async);
    work.then([owner, destroyed](const std::exception_ptr&) {
      owner->reset();
      *destroyed = true;
    });
    EXPECT_TRUE(wait_until([&] { return destroyed->load(); }));
  });
}

TEST_P(Concurrency, ThreadsUseOverlappingGroupsConcurrently) {
  run(3, [](Group& group) {
    std::vector<Group> groups;
    for (const auto& ranks : {std::vector{2, 0, 1}, {0, 1}, {2, 1}, {0, 1}}) {
      if (std::ranges::count(ranks, group.rank()) != 0) groups.push_back(group.subgroup(ranks));
    }
    run_threads(static_cast<int>(groups.size()), [&](int index) {
      Group& subgroup = groups[index];
      for (std::uint64_t seed = 0; seed < 25; ++seed) {
        CollectiveChecker checker(Case::create_random(seed, subgroup.size(), MiB), subgroup.rank(),
                                  subgroup.size());
        checker.start(subgroup, {.async = seed % 2 == 0}).wait();
        EXPECT_EQ(checker.verify(), "");
      }
    });
  });
}

TEST_P(Concurrency, DataForOneGroupDoesNotBlockAnotherBehindIt) {
  run(2, [](Group& group) {
    const std::vector all_ranks{0, 1};
    std::vector<Group> groups;
    std::vector<std::vector<int>> data(6, std::vector<int>(2'000'000));
    std::vector<Work> works;
    for (int i = 0; i < 6; ++i) {
      groups.push_back(group.subgroup(all_ranks));
      if (group.rank() == 1) continue;
      std::iota(data[i].begin(), data[i].end(), i);
      works.push_back(groups[i].broadcast(data[i], 0, async));
    }
    for (int i = 5; i >= 0; --i) {
      group.rank() == 0 ? works[i].wait() : groups[i].broadcast(data[i], 0).wait();
      EXPECT_EQ(data[i].back(), 1'999'999 + i);
    }
  });
}

TEST_P(Concurrency, ASubgroupMayBeCreatedLateAndOutliveItsParent) {
  run(3, [](Group& group) {
    if (group.rank() == 1) return;
    if (group.rank() == 0) std::this_thread::sleep_for(100ms);
    Group pair = group.subgroup(std::vector{2, 0}, "late");
    group.close();
    EXPECT_EQ(pair.rank(), group.rank() == 2 ? 0 : 1);
    int value = group.rank() + 40;
    pair.broadcast({&value, 1}, 0);
    EXPECT_EQ(value, 42);
  });
}

TEST_P(Concurrency, StagingRunsInTheGroupsOrder) {
  struct DoublingStaging final : Staging {
    explicit DoublingStaging(int& shared) : value(shared) {}
    void before() override { staged = 2 * value; }
    void after() override { value = staged; }
    int& value;
    int staged = 0;
  };
  run(2, [](Group& group) {
    int value = 1;
    if (group.rank() == 1) std::this_thread::sleep_for(20ms);
    for (int i = 0; i < 5; ++i) {
      const auto staging = std::make_shared<DoublingStaging>(value);
      group.all_reduce({&staging->staged, 1}, {}, {.async = true, .staging = staging});
    }
    group.barrier();
    EXPECT_EQ(value, 1024);
  });
}

TEST_P(Concurrency, AFenceReservesAPositionForLaterCalls) {
  run(2, [](Group& group) {
    std::array values{1, 10};
    Work fence;
    if (group.rank() == 0) {
      fence = group.fence();
    } else {
      group.all_reduce({values.data(), 1});
    }
    const Work second = group.all_reduce({&values[1], 1}, {}, async);
    if (group.rank() == 0) group.all_reduce({values.data(), 1}, {}, {.ahead_of = &fence});
    fence.lift();
    second.wait();
    EXPECT_EQ(values, (std::array{2, 20}));
  });
}

TEST_P(Concurrency, ARankIsBehindOnceAPeerSendsToItOrWaitsForIt) {
  run(2, [](Group& group) {
    Group side = group.subgroup(std::array{0, 1});
    for (const int root : {0, 1}) {
      std::array value{group.rank()};
      EXPECT_FALSE(group.is_behind());
      side.barrier();
      if (group.rank() == 0) {
        EXPECT_TRUE(wait_until([&] { return group.is_behind(); }));
      }
      group.broadcast(value, root);
      EXPECT_EQ(value[0], root);
    }
  });
}

TEST_P(Concurrency, AFenceHasItsOwnTimeoutAndAnAbortItsOwnCause) {
  run(2, [](Group& group) {
    Group side = group.subgroup(std::array{0, 1});
    expect_error(ErrorKind::timeout, [&] { group.fence(nullptr, 10ms).wait(); });
    if (side.rank() == 0) side.abort(Error(ErrorKind::system, "the device is lost", 1));
    const Error error = expect_error(ErrorKind::system, [&] { side.barrier(); });
    EXPECT_THAT(error.what(), HasSubstr("the device is lost"));
    EXPECT_EQ(error.rank(), 1);
  });
}

TEST_P(Concurrency, AValidatedCallStartsNothingAndAReceiveReportsItsSize) {
  run(2, [](Group& group) {
    std::array values{1, 2, 3};
    const CallOptions validate{.async = true, .validates_only = true};
    expect_error(ErrorKind::invalid_argument, [&] { group.broadcast(values, 2, validate); });
    if (group.rank() == 0) {
      EXPECT_TRUE(group.all_reduce(values, {}, validate).done());
      group.send({values.data(), 2}, 1);
    } else {
      const Work work =
          group.receive(values, 0, 0, {.async = true, .allows_shorter_message = true});
      work.wait();
      EXPECT_EQ(work.message_bytes(), 2 * sizeof(int));
    }
    group.barrier();
  });
}

TEST_P(Concurrency, OnlyLocalRanksImportEachOthersMemory) {
  run(2, [](Group& group) {
    const auto block = group.allocate(MiB);
    block.get()[100] = static_cast<std::byte>(7 + group.rank());
    const auto offset = group.export_memory({block.get() + 100, 1});
    const bool is_local = group.transport() == "shm";
    ASSERT_EQ(offset.has_value(), is_local);
    const std::array local_offset{offset.value_or(0)};
    std::array<std::uint64_t, 2> offsets{};
    group.all_gather(local_offset, offsets);
    EXPECT_FALSE(group.export_memory(std::as_bytes(std::span(offsets))));
    const int peer = 1 - group.rank();
    EXPECT_EQ(group.import_memory(peer, UINT64_MAX, 2), nullptr);
    const auto imported = group.import_memory(peer, offsets[peer], 1);
    ASSERT_EQ(imported != nullptr, is_local);
    if (is_local) {
      EXPECT_EQ(*imported, static_cast<std::byte>(7 + peer));
    }
    group.barrier();
  });
}

UNISONO_ON_EACH_TRANSPORT(Concurrency);

}  // namespace
}  // namespace unisono::testing
