#include "bootstrap/bootstrap_all_gather.hpp"
#include "os/network.hpp"
#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

void initialize_and_sum(Store& store, int rank, int size) {
  Group group(store, rank, size, {.timeout = test_timeout});
  int value = rank + 1;
  group.all_reduce({&value, 1});
  EXPECT_EQ(value, size * (size + 1) / 2);
}

std::string get_init_error(ErrorKind kind, Store& store, int rank, int size,
                           Millis timeout = test_timeout) {
  return expect_error_message(kind, [&] { Group(store, rank, size, {.timeout = timeout}); });
}

TEST(Bootstrap, IgnoresStaleKeysOfEarlierRuns) {
  const auto store = KeyValueStore::in_memory();
  for (const int late_rank : {0, 1, 2, 0}) {
    const int size = 3 + late_rank % 2;
    if (late_rank != 1) {
      // A run that times out with ranks missing.
      run_threads(2, [&](int rank) {
        expect_error(ErrorKind::timeout, [&] { Group(*store, rank, 5, {.timeout = 100ms}); });
      });
    }
    run_threads(size, [&](int rank) {
      if (rank == late_rank) std::this_thread::sleep_for(80ms);
      initialize_and_sum(*store, rank, size);
    });
  }
}

TEST(Bootstrap, TimeoutListsTheMissingRanks) {
  for (const int first : {0, 1}) {
    const auto store = KeyValueStore::in_memory();
    run_threads(2, [&](int index) {
      EXPECT_THAT(
          get_init_error(ErrorKind::timeout, *store, first + 2 * index, 4, 1s),
          HasSubstr(first == 0 ? "waiting for ranks 1, 3 of 4" : "waiting for ranks 0, 2 of 4"));
    });
  }
}

TEST(Bootstrap, ReportsADuplicateRankToAll) {
  for (const int duplicate_rank : {0, 1}) {
    const auto store = KeyValueStore::in_memory();
    run_threads(3, [&](int index) {
      EXPECT_THAT(
          get_init_error(ErrorKind::mismatch, *store, index == 2 ? duplicate_rank : index, 3),
          HasSubstr("two processes claim rank " + std::to_string(duplicate_rank) + ": pid"));
    });
  }
}

TEST(Bootstrap, ReportsDifferentWorldSizesToAll) {
  const auto store = KeyValueStore::in_memory();
  run_threads(2, [&](int rank) {
    EXPECT_THAT(get_init_error(ErrorKind::mismatch, *store, rank, 2 + rank),
                AllOf(HasSubstr("expects 2 ranks, but rank 1"), HasSubstr("expects 3")));
  });
}

TEST(Bootstrap, MessagesUseTheParticipantNoun) {
  const auto run_exchange = [](Store& store, int rank, int size, Millis timeout) {
    BootstrapDeadline deadline("this node", {.timeout = timeout});
    deadline.participant_noun = "node";
    BootstrapAllGather(store, rank, size, deadline).exchange([] { return ""; });
  };
  const auto store = KeyValueStore::in_memory();
  run_threads(2, [&](int rank) {
    EXPECT_THAT(expect_error_message(ErrorKind::mismatch,
                                     [&] { run_exchange(*store, rank, 2 + rank, test_timeout); }),
                AllOf(HasSubstr("expects 2 nodes, but node 1"), ::testing::Not(HasSubstr("rank"))));
  });
  EXPECT_THAT(expect_error_message(ErrorKind::timeout, [&] { run_exchange(*store, 0, 3, 50ms); }),
              HasSubstr("waiting for nodes 1, 2 of 3"));
}

TEST(Bootstrap, FailureOfRankZeroReachesRegisteredRanks) {
  const auto store = KeyValueStore::in_memory();
  int check_count = 0;  // The first check may precede rank 0's read of the registration.
  const auto interrupt_after_registration = [&] {
    if (store->get("unisono/1/guest/1", 0ms) && ++check_count > 1)
      throw Error(ErrorKind::aborted, "interrupted by the test");
  };
  run_threads(2, [&](int rank) {
    Options options{.timeout = test_timeout};
    if (rank == 0) options.check_interrupt = interrupt_after_registration;
    EXPECT_THAT(expect_error_message(ErrorKind::aborted, [&] { Group(*store, rank, 3, options); }),
                HasSubstr("interrupted by the test"));
  });
}

// Ignores get()'s timeout, since the number of expired requests depends on time, not on world size.
class CountingStore final : public Store {
 public:
  explicit CountingStore(std::shared_ptr<Store> store) : store_(std::move(store)) {}

  void set(std::string_view key, std::string_view value) override {
    ++request_count;
    store_->set(key, value);
  }
  std::optional<std::string> get(std::string_view key, Millis /*wait*/) override {
    ++request_count;
    return store_->get(key, test_timeout);
  }
  std::int64_t add(std::string_view key, std::int64_t amount) override {
    ++request_count;
    return store_->add(key, amount);
  }

  int request_count = 0;

 private:
  std::shared_ptr<Store> store_;
};

// Group initialization takes three exchanges.
TEST(Bootstrap, RequestCountPerRankIsConstantInHugeWorlds) {
  for (const int size : {4, 1024}) {
    const StoreServer server(os::loopback, 0, "secret");
    std::vector<std::shared_ptr<Store>> clients(static_cast<std::size_t>(size));
    for (auto& client : clients)
      client = KeyValueStore::connect(os::loopback, server.port(), "secret", test_timeout);
    run_threads(size, [&](int rank) {
      CountingStore store(clients[rank]);
      if (rank != 0) clients[rank]->get("unisono/1/host", test_timeout);
      BootstrapDeadline deadline("a rank", {.timeout = test_timeout});
      BootstrapAllGather all_gather(store, rank, size, deadline);
      for (int round = 0; round < 3; ++round) {
        EXPECT_EQ(all_gather.exchange([&] { return std::to_string(rank); }).back(),
                  std::to_string(size - 1));
      }
      EXPECT_EQ(store.request_count, rank == 0 ? 5 + 3 * (size - 1) : 8);
    });
  }
}

TEST(Bootstrap, ConnectsALargeWorldLazily) {
  constexpr int size = 34;
  run_ranks(size, TransportMode::tcp, [](Group& group) {
    std::vector<int> data(20'000, group.rank());
    group.all_reduce({data.data(), 10});
    group.all_reduce({data.data() + 10, data.size() - 10});
    EXPECT_EQ(std::ranges::count(data, size * (size - 1) / 2), std::ssize(data));
    int value = group.rank();
    const Work send_work = group.send({data.data(), 1}, (group.rank() + 11) % size, 0, async);
    group.receive({&value, 1}, (group.rank() + size - 11) % size);
    send_work.wait();
    EXPECT_EQ(value, data[0]);
  });
}

}  // namespace
}  // namespace unisono::testing
