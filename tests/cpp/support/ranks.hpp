// Runs ranks as threads or as processes.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <string>
#include <thread>

#include "base/poll_until.hpp"
#include "os/process/process_supervisor.hpp"
#include "unisono/unisono.hpp"

namespace unisono::testing {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using ::testing::AllOf;
using ::testing::HasSubstr;

enum class TransportMode : std::uint8_t {
  shm,
  tcp,
  mixed,  // Every third rank uses only TCP, and the others use shared memory.
};

std::string get_mode_name(TransportMode mode);

/// Long enough for a slow emulator, and short enough to report a hang as a failure.
inline constexpr Millis test_timeout = 120s;

/// An exception from `body` fails the current test. The result's destructor joins the thread.
[[nodiscard]] std::jthread start_test_thread(std::string name, std::function<void()> body);
void run_threads(int count, const std::function<void(int index)>& body);
void run_ranks(int size, TransportMode mode, const std::function<void(Group&)>& body);

/// A suite that runs once over each transport.
class OnEachTransport : public ::testing::TestWithParam<TransportMode> {
 protected:
  static void run(int size, const std::function<void(Group&)>& body) {
    run_ranks(size, GetParam(), body);
  }
};

#define UNISONO_ON_EACH_TRANSPORT(suite)                                                           \
  INSTANTIATE_TEST_SUITE_P(Over, suite, ::testing::Values(TransportMode::shm, TransportMode::tcp), \
                           [](const auto& test) { return get_mode_name(test.param); })

/// The Error that `action` throws. Fails the test if there is none, or one of another kind.
Error expect_error(ErrorKind kind, const std::function<void()>& action);

inline std::string expect_error_message(ErrorKind kind, const std::function<void()>& action) {
  return expect_error(kind, action).what();
}

template <class Condition>
bool wait_until(Condition condition) {
  return poll_until(deadline_after(test_timeout), 1ms, condition);
}

class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  const std::filesystem::path path;
};

/// The body of a rank that runs as a process: `unisono_tests --scenario NAME [STORE_FILE RANK
/// SIZE]`. Without the last three arguments it needs a launcher.
struct Scenario {
  Scenario(const std::string& name, std::function<void(Group&)> body);
  static int main(const std::vector<std::string>& arguments);
};

/// Returns the exit status of each rank's process.
std::vector<os::Exit> run_processes(const std::string& scenario, int size, TransportMode mode);

}  // namespace unisono::testing
