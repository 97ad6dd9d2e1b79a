#include "collectives/algorithms/bruck.hpp"

#include <bit>

namespace unisono::collectives {

// In each round a rank sends the upper half of its remaining blocks to the rank `distance` ahead,
// and reduces the lower half with the blocks from the rank `distance` behind.
Task reduce_by_halving(Step& step, const Team& team, BruckBuffer& data, Stage stage) {
  const int n = team.size();
  const int local_rank = team.get_rank_at(0);
  const Bytes buffer = data.get_blocks(0, n);
  // A reduction with one source only applies the factor of a premultiplied sum.
  step.reduce(
      {local_rank, buffer, buffer.data(), {}, {.is_first = stage.is_first, .is_last = false}});
  co_await step;
  const auto max_distance = static_cast<int>(std::bit_floor(static_cast<unsigned>(n - 1)));
  for (int distance = max_distance; distance > 0; distance /= 2) {
    const int count = std::min(distance, n - distance);
    const std::array<int, 2> pair{team.get_rank_at(-distance), local_rank};
    step.send(team.get_rank_at(distance), data.get_blocks(distance, count));
    step.reduce({.from = pair,
                 .local_input = data.get_blocks(0, count),
                 .output = buffer.data(),
                 .stage = {.is_first = false, .is_last = distance == 1 && stage.is_last}});
    co_await step;
  }
}

// The exchanges of reduce_by_halving() in reverse order.
Task gather_by_doubling(Step& step, const Team& team, BruckBuffer& data) {
  for (int distance = 1; distance < team.size(); distance *= 2) {
    const int count = std::min(distance, team.size() - distance);
    step.send(team.get_rank_at(-distance), data.get_blocks(0, count));
    step.receive(team.get_rank_at(distance), data.get_blocks(distance, count));
    co_await step;
  }
}

}  // namespace unisono::collectives
