// grow() and join() when a process fails, and the keys that they leave in the store.
#include <array>
#include <atomic>
#include <climits>

#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

struct SimulatedExit : std::exception {};

/// Throws SimulatedExit at write number `max_write_count` + 1 and at every later request, so its
/// user cannot clean up. A write is a set() or an add() of a nonzero amount.
class CrashingStore final : public Store {
 public:
  CrashingStore(Store& store, int max_write_count) : store_(store), writes_left_(max_write_count) {}

  void set(std::string_view key, std::string_view value) override {
    count_writes(1);
    store_.set(key, value);
  }
  std::optional<std::string> get(std::string_view key, Millis wait) override {
    count_writes(0);
    return store_.get(key, wait);
  }
  std::int64_t add(std::string_view key, std::int64_t amount) override {
    count_writes(amount != 0 ? 1 : 0);
    return store_.add(key, amount);
  }

 private:
  void count_writes(int count) {
    writes_left_ -= count;
    if (writes_left_ < 0) throw SimulatedExit();
  }

  Store& store_;
  int writes_left_;
};

int count_ranks(Group& group) {
  std::array count{1};
  group.all_reduce(count);
  return count[0];
}

constexpr int old_rank_count = 3;
constexpr int process_count = 5;

// Returns whether process `crashing_index` exited at write number `max_write_count` + 1.
// A failure that goes undetected ends in a timeout, which fails the test.
bool grow_with_crash(int crashing_index, int max_write_count) {
  const auto store = KeyValueStore::in_memory();
  const auto bootstrap_store = KeyValueStore::in_memory();
  std::atomic<bool> has_crashed = false;
  run_threads(process_count, [&](int index) {
    const Options options{.timeout = test_timeout};
    CrashingStore local_store(*store, index == crashing_index ? max_write_count : INT_MAX);
    std::optional<Group> group;
    try {
      group = index < old_rank_count ? Group(*bootstrap_store, index, old_rank_count, options)
                                     : Group::join(local_store, options);
      if (index < old_rank_count) {
        const int expected_count = process_count - old_rank_count;
        try {
          group = group->grow(local_store, expected_count);
        } catch (const Error& error) {
          EXPECT_NE(error.kind(), ErrorKind::timeout) << error.what();
          EXPECT_TRUE(wait_until([&] { return has_crashed.load(); })) << error.what();
          group = group->shrink();
          group = group->grow(local_store, expected_count);
        }
      }
    } catch (const SimulatedExit&) {
      has_crashed = true;
      group.reset();
      if (index < old_rank_count) return;
      group = Group::join(*store, options);  // Its replacement.
    }
    const int rank_count = count_ranks(*group);
    EXPECT_EQ(rank_count, process_count - (has_crashed && crashing_index < old_rank_count ? 1 : 0));
  });
  return has_crashed;
}

class GrowingWithCrash : public ::testing::TestWithParam<int> {};

TEST_P(GrowingWithCrash, AtEachStoreWriteIsDetectedAndTheNextGrowAdmitsTheOthers) {
  int max_write_count = 0;
  while (!HasFailure() && grow_with_crash(GetParam(), max_write_count)) ++max_write_count;
  EXPECT_GE(max_write_count, 4);
}

INSTANTIATE_TEST_SUITE_P(CrashingProcess, GrowingWithCrash, ::testing::Values(0, 2, 4));

TEST(Growing, LeavesAConstantNumberOfKeysInTheStore) {
  const auto store = KeyValueStore::in_memory();
  for (int round = 0; round < 3; ++round) {
    std::jthread joiner = start_test_thread(
        "joiner", [&] { Group::join(*store, {.timeout = test_timeout}).barrier(); });
    run_ranks(2, TransportMode::shm, [&](Group& group) { group.grow(*store, 1).barrier(); });
    joiner.join();
    EXPECT_LE(store->key_count(), 2);
  }
}

TEST(Growing, AcceptsTheMaximumTimeout) {
  const auto store = KeyValueStore::in_memory();
  run_threads(3, [&](int index) {
    const Options options{.timeout = Millis::max()};
    Group group =
        index < 2 ? Group(*store, index, 2, options).grow(*store, 1) : Group::join(*store, options);
    EXPECT_EQ(count_ranks(group), 3);
  });
}

}  // namespace
}  // namespace unisono::testing
