#include "collectives/segments.hpp"
#include "collectives/selection.hpp"
#include "collectives/zero_copy_call.hpp"

namespace unisono::collectives {
namespace {

// Pipelined tree: each rank forwards each chunk to its children on arrival. Within a host a chunk
// is written once and read by all. One latency per level; the buffer is sent once per child host.
Task broadcast_tree(Step& step, const CollectiveArgs& args, Operands data) {
  const Tree& tree = args.tree;
  if (tree.parent < 0) {
    step.send(tree.children, data.input, data.output.data());
  } else {
    step.receive(tree.parent, data.output, tree.children);
  }
  co_await step;
}

// Zero-copy: the root exports its buffer, and the others copy from it, into any memory. Each then
// replies whether it could. The root sends the data to those that could not.
Task broadcast_by_export(Step& step, const CollectiveArgs& args) {
  const Team& team = args.topology.all_ranks;
  ZeroCopyCall call(step, args);
  co_await ZeroCopyCall::export_buffers(step, call);
  if (call.is_exported()) {
    std::vector<std::byte> has_copied(team.ranks.size());
    for (const int rank : team.other_ranks) step.receive(rank, {&has_copied[rank], 1});
    co_await step;
    call.release_export();
    std::erase_if(args.tree.children, [&](int rank) { return has_copied[rank] != std::byte{0}; });
  }
  co_await run_elementwise(step, args, broadcast_tree);
}

Task broadcast_by_import(Step& step, const CollectiveArgs& args) {
  const int root = args.signature.root;
  Flow& flow = step.get_context().get_flow(root);
  step.watch_flow(flow, Step::Event::readable);
  co_await step;
  if (step.has_export_handle(flow)) {
    args.stage_all_buffers(step);  // The reply is not one of the call's buffers.
    const bool can_copy = !args.stages_segments && ZeroCopyCall::can_import(step);
    if (can_copy) {
      ZeroCopyCall call(step, args);
      co_await ZeroCopyCall::copy(step, call, root, &ExportHandle::input_offset, 0,
                                  args.output.buffer);
    }
    const auto has_copied = static_cast<std::byte>(can_copy);
    step.send(root, {&has_copied, 1});
    co_await step;
    if (can_copy) co_return;
  }
  co_await run_elementwise(step, args, broadcast_tree);
}

}  // namespace

Task broadcast(Step& step, const CollectiveArgs& args) {
  build_tree(args.tree, args.topology, args.signature.root,
             selection::get_tree_fan_out(args.topology, args.call.bytes));
  if (selection::allows_zero_copy(args.topology.all_ranks, args.signature, args.call.bytes)) {
    if (args.topology.rank != args.signature.root) return broadcast_by_import(step, args);
    if (ZeroCopyCall::can_export(step, args)) return broadcast_by_export(step, args);
  }
  return run_elementwise(step, args, broadcast_tree);
}

}  // namespace unisono::collectives
