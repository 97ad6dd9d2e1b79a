#include "collectives/collectives.hpp"
#include "collectives/selection.hpp"

namespace unisono::collectives {

// In a small group every rank signals all others, in one exchange. A large group uses a
// dissemination barrier: in round k of ceil(log2 n), a rank signals the rank 2^k ahead.
Task barrier(Step& step, const CollectiveArgs& args) {
  const Team& team = args.topology.all_ranks;
  if (!selection::uses_log_rounds(team)) {
    step.send(team.other_ranks, {});
    for (const int rank : team.other_ranks) step.receive(rank, {});
    co_await step;
    co_return;
  }
  for (int distance = 1; distance < team.size(); distance *= 2) {
    step.send(team.get_rank_at(distance), {});
    step.receive(team.get_rank_at(-distance), {});
    co_await step;
  }
}

}  // namespace unisono::collectives
