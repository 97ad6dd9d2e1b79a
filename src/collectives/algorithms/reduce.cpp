#include "collectives/segments.hpp"
#include "collectives/selection.hpp"

namespace unisono::collectives {
namespace {

// Pipelined tree: each rank reduces its children's chunks with its input and forwards the result,
// so only the root needs an output. One latency per level; each rank sends the buffer once.
Task reduce_tree(Step& step, const CollectiveArgs& args, Operands data) {
  const Topology& topology = args.topology;
  const ConstBytes input = data.input;
  const int root = args.signature.root;
  Tree& tree = args.tree;
  if (selection::requires_single_step(args.signature)) {
    tree.parent = topology.rank == root ? -1 : root;
    tree.children.clear();
    if (topology.rank == root) tree.children = topology.all_ranks.other_ranks;
  } else {
    build_tree(tree, topology, root, selection::get_tree_fan_out(topology, input.size()));
  }

  std::vector<int>& sources = tree.children;
  sources.push_back(topology.rank);
  std::ranges::sort(sources);
  if (tree.parent < 0) {
    step.reduce({.from = sources, .local_input = input, .output = data.output.data()});
  } else {
    step.reduce(
        {.from = sources, .local_input = input, .to = tree.parent, .stage = {.is_last = false}});
  }
  co_await step;
}

}  // namespace

Task reduce(Step& step, const CollectiveArgs& args) {
  return run_elementwise(step, args, reduce_tree);
}

}  // namespace unisono::collectives
