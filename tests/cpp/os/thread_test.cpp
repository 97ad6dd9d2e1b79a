#include "os/thread.hpp"

#include <gtest/gtest-spi.h>

#include <atomic>

#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

TEST(Threads, DoNotRunBeforeTheirCreatorHasTheHandle) {
  std::atomic<bool> has_run = false;
  const auto launch_slowly = [&](auto wrapper) {
    std::jthread thread(std::move(wrapper));
    std::this_thread::sleep_for(100ms);
    EXPECT_FALSE(has_run);
    return thread;
  };
  os::launch_synchronized(launch_slowly, [&] { has_run = true; }).join();
  EXPECT_TRUE(has_run);
}

TEST(Threads, ThatReturnImmediatelyCanBeJoined) {
  run_threads(3, [](int index) {
    for (int round = 0; round < 300; ++round) {
      os::start_thread([] {}).join();
      EXPECT_EQ(os::start_async([&] { return index + round; }).get(), index + round);
    }
  });
}

TEST(Threads, OfATestReportAnExceptionAsAFailure) {
  const auto throw_standard = [] { throw std::domain_error("expected"); };
  const auto throw_integer = [] { throw 1; };
  EXPECT_NONFATAL_FAILURE_ON_ALL_THREADS(start_test_thread("first", throw_standard).join(),
                                         "thread first: expected");
  EXPECT_NONFATAL_FAILURE_ON_ALL_THREADS(start_test_thread("second", throw_integer).join(),
                                         "thread second: an exception of unknown type");
}

}  // namespace
}  // namespace unisono::testing
