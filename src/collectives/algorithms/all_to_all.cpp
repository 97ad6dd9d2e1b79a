#include "collectives/collectives.hpp"

namespace unisono::collectives {

// All pairs exchange blocks concurrently, in one step. In place, a chunk is sent, then overwritten.
Task all_to_all(Step& step, const CollectiveArgs& args) {
  const Team& team = args.topology.all_ranks;
  for (const int rank : team.other_ranks) {
    step.send(rank, args.input[rank]);
    step.receive(rank, args.output[rank]);
    if (args.input[rank].data() == args.output[rank].data()) step.order_after_send();
    step.mark_exchange(rank);
  }
  step.send({}, args.input[team.index], args.output[team.index].data());
  co_await step;
}

}  // namespace unisono::collectives
