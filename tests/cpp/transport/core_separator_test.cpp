#include "transport/shm/core_separator.hpp"

#include "os/system.hpp"
#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

// Returns whether the thread is on another processor after a yield that a peer reported `age` ago.
bool is_moved_by_yield(Millis age, bool has_switched) {
  shm::Control local{};
  shm::Control peer{};
  shm::CoreSeparator separator(local);
  separator.add_peer(peer);
  const Instant now = Clock::now();
  const int processor = os::get_current_processor();
  peer.yield_processor = processor;
  peer.yield_time = (now - age).time_since_epoch().count();
  separator.handle_yield(now, has_switched);
  return os::get_current_processor() != processor;
}

// The scheduler may also move the thread at any time, hence the majority.
bool is_usually_moved(Millis age, bool has_switched) {
  int move_count = 0;
  for (int trial = 0; trial < 21; ++trial)
    move_count += is_moved_by_yield(age, has_switched) ? 1 : 0;
  return move_count > 10;
}

TEST(CoreSeparator, MovesOnlyARankThatAlternatesWithAPeerAndKeepsItsAffinityMask) {
  const std::vector<int> cores = os::list_usable_cores();
  if (os::get_current_processor() < 0 || cores.size() < 2) GTEST_SKIP();
  EXPECT_TRUE(is_usually_moved(0ms, /*has_switched=*/true));
  EXPECT_FALSE(is_usually_moved(0ms, /*has_switched=*/false));
  EXPECT_FALSE(is_usually_moved(10ms, /*has_switched=*/true));
  EXPECT_EQ(os::list_usable_cores(), cores);
}

}  // namespace
}  // namespace unisono::testing
