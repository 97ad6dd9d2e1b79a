#include "collectives/collectives.hpp"

namespace unisono::collectives {

// The root sends directly to every rank, because only those two know the block's size. One step.
Task scatter(Step& step, const CollectiveArgs& args) {
  const Team& team = args.topology.all_ranks;
  const int root = args.signature.root;
  if (team.index == root) {
    for (const int rank : team.other_ranks) step.send(rank, args.input[rank]);
    step.send({}, args.input[root], args.output.buffer.data());
  } else {
    step.receive(root, args.output.buffer);
  }
  co_await step;
}

}  // namespace unisono::collectives
