// The ranks of tests/python/test_soak.py.
#include <fstream>
#include <iostream>

#include "os/system.hpp"
#include "support/collective_checker.hpp"
#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

constexpr int excluded_status = 3;
constexpr int wrong_value_status = 4;

void run_random_calls(Group& group, std::uint64_t seed, int case_count, std::size_t max_bytes) {
  for (int index = 0; index < case_count; ++index) {
    const Case test_case = Case::create_random(seed * case_count + index, group.size(), max_bytes);
    CollectiveChecker checker(test_case, group.rank(), group.size());
    checker.start(group, {.async = index % 2 == 0}).wait();
    if (const std::string mismatch = checker.verify(); !mismatch.empty()) {
      std::cerr << mismatch << '\n';
      std::_Exit(wrong_value_status);
    }
  }
  const int previous = (group.rank() + group.size() - 1) % group.size();
  const std::vector<std::uint64_t> sent(1 + seed * 997 % (max_bytes / 4), seed + group.rank());
  std::vector<std::uint64_t> received(sent.size());
  const Work send_work = group.send(sent, (group.rank() + 1) % group.size(), 0, async);
  group.receive(received, previous);
  send_work.wait();
  if (std::ranges::count(received, seed + previous) != std::ssize(received))
    std::_Exit(wrong_value_status);
}

// Each round admits joining processes, runs collectives and removes lost ranks. The current rank 0
// logs each committed round.
const Scenario recovers_from_faults("recovers_from_faults", [](Group& initial_group) {
  const auto directory = os::to_path(os::get_environment_variable("SOAK_DIRECTORY").value_or(""));
  const auto store = KeyValueStore::in_file(directory / "store");
  try {
    Group group = os::get_environment_variable("SOAK_IS_INITIAL_RANK")
                      ? std::move(initial_group)
                      : Group::join(*store, {.timeout = 5s});
    group.set_timeout(2s);
    for (std::uint64_t round = 1; true;) {
      bool is_successful = false;
      try {
        group = group.grow(*store);
        group.all_reduce({&round, 1}, ReduceOp::max);
        run_random_calls(group, round, 4, 300 * KiB);
        is_successful = true;
      } catch (const Error&) {
        // agree() reports the failure.
      }
      if (!group.agree(is_successful)) {
        group = group.shrink();
        continue;
      }
      if (group.rank() == 0) {
        std::ofstream(directory / "log", std::ios::app)
            << std::to_string(round) + " " + std::to_string(group.size()) + "\n";
      }
      ++round;
    }
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    std::_Exit(excluded_status);
  }
});

// At two points, rank 0 prints its process ID and waits for a line on stdin.
const Scenario million_calls("million_calls", [](Group& group) {
  for (int round = 0; round < 11'000; ++round) {
    if (group.rank() == 0 && (round == 999 || round == 10'999)) {
      std::cout << os::get_process_id() << '\n';
      std::cin.ignore();
    }
    run_random_calls(group, round, 98, round % 100 == 0 ? 300 * KiB : 300);
    if (round % 10 == 0) group = group.shrink();
  }
});

}  // namespace
}  // namespace unisono::testing
