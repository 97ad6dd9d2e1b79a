// Ranks for the tests in tests/platforms, which start them through a launcher.
#include <iostream>

#include "support/collective_checker.hpp"
#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

const Scenario lingers("sleeps", [](Group& group) {
  group.barrier();
  if (group.rank() == 0) std::cout << "ready" << std::endl;  // NOLINT(performance-avoid-endl)
  std::this_thread::sleep_for(10 * test_timeout);
});

const Scenario one_fails("one_fails", [](Group& group) {
  if (group.rank() == 1) std::_Exit(7);
  std::this_thread::sleep_for(10 * test_timeout);
});

// Rank 0 does not flush stdout, and is terminated by the launcher.
const Scenario saves_checkpoint("saves_checkpoint", [](Group& group) {
  group.barrier();
  if (group.rank() == 1) std::_Exit(7);
  std::this_thread::sleep_for(1s);
  std::cout << "checkpoint saved\n";
  std::this_thread::sleep_for(10 * test_timeout);
});

void send_blocks(Group& group, const std::vector<Data>& blocks) {
  std::vector<std::int64_t> sizes(static_cast<std::size_t>(group.size()), -1);
  for (std::size_t i = 0; i < blocks.size(); ++i) sizes[i] = std::ssize(blocks[i]);
  group.send(sizes, 0);
  for (const Data& block : blocks) group.send(block, 0);
}

// Rank 0 is a PyTorch program. Before each call, rank 1 sends it the operation, the input and the
// expected output. Then all ranks reduce arbitrary bit patterns and compare their results.
const Scenario mixed_with_pytorch("mixed_with_pytorch", [](Group& group) {
  for (const Case& test_case : list_cases(group.size(), {77, 20'001})) {
    if (test_case.count > 77 && test_case.op != ReduceOp::sum) continue;
    // PyTorch has neither locations nor scans.
    if (has_location(test_case.type) ||
        get_descriptor(test_case.kind).reduction == ReductionMode::prefix)
      continue;
    if (group.rank() == 1) {
      const CollectiveChecker torch_checker(test_case, 0, group.size());
      const std::vector<double> command{
          static_cast<double>(test_case.kind), static_cast<double>(test_case.type),
          static_cast<double>(test_case.op), torch_checker.reduction.factor,
          static_cast<double>(test_case.root)};
      group.send(command, 0);
      send_blocks(group, torch_checker.get_input_blocks());
      send_blocks(group, torch_checker.get_output_blocks());
    }
    CollectiveChecker checker(test_case, group.rank(), group.size());
    checker.start(group);
    EXPECT_EQ(checker.verify(), "");
  }
  const std::vector<double> end_marker(5);
  if (group.rank() == 1) group.send(end_marker, 0);

  for (const DataType type : list_data_types()) {
    if (has_location(type)) continue;
    for (const ReduceOp op : list_reductions(type)) {
      constexpr std::size_t count = 999;
      Data data = generate_data(type, count, group.rank(), Values::any);
      group.all_reduce({data.data(), count, type}, {op, 0.3});
      Data gathered(data.size() * group.size());
      group.all_gather(data, gathered);
      for (int rank = 0; rank < group.size(); ++rank) {
        EXPECT_TRUE(std::equal(data.begin(), data.end(), &gathered[rank * data.size()]))
            << unisono::name_of(type) << ' ' << unisono::name_of(op) << " differs on rank " << rank;
      }
    }
  }
});

}  // namespace
}  // namespace unisono::testing
