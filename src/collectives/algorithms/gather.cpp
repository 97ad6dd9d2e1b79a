#include "collectives/collectives.hpp"

namespace unisono::collectives {

// Every rank sends directly to the root, because only those two know the block's size. One step.
Task gather(Step& step, const CollectiveArgs& args) {
  const Team& team = args.topology.all_ranks;
  const int root = args.signature.root;
  if (team.index == root) {
    step.send({}, args.input.buffer, args.output[root].data());
    for (const int rank : team.other_ranks) step.receive(rank, args.output[rank]);
  } else {
    step.send(root, args.input.buffer);
  }
  co_await step;
}

}  // namespace unisono::collectives
