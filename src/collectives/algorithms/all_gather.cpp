#include "collectives/algorithms/bruck.hpp"
#include "collectives/selection.hpp"
#include "collectives/zero_copy_call.hpp"

namespace unisono::collectives {
namespace {

// Direct: every rank sends its block to all other ranks. One exchange; n - 1 blocks sent.
Task all_gather_direct(Step& step, const CollectiveArgs& args) {
  const Team& team = args.topology.all_ranks;
  step.send(team.other_ranks, args.input.buffer, args.output[team.index].data());
  for (const int rank : team.other_ranks) step.receive(rank, args.output[rank]);
  if (team.size() == 2) step.mark_exchange(team.other_ranks[0]);
  co_await step;
}

// Zero-copy: every rank copies the exported blocks. Two exchanges of a few bytes.
Task all_gather_zero_copy(Step& step, const CollectiveArgs& args) {
  const Team& team = args.topology.all_ranks;
  ZeroCopyCall call(step, args);
  co_await ZeroCopyCall::exchange_handles(step, call);
  if (!call.is_exported()) {
    co_await all_gather_direct(step, args);
    co_return;
  }
  for (const int rank : team.other_ranks)
    co_await ZeroCopyCall::copy(step, call, rank, &ExportHandle::input_offset, 0,
                                args.output[rank]);
  step.send({}, args.input.buffer, args.output[team.index].data());
  co_await ZeroCopyCall::synchronize(step);
  call.release_export();
}

// Bruck: the number of blocks that a rank holds doubles in each of ceil(log2 n) exchanges.
Task all_gather_bruck(Step& step, const CollectiveArgs& args) {
  args.stage_all_buffers(step);
  const Team& team = args.topology.all_ranks;
  BruckBuffer data(team, [&](int rank) { return args.output[rank]; });
  data.copy_in(0, args.input.buffer);
  co_await gather_by_doubling(step, team, data);
  for (int i = 0; i < team.size(); ++i) data.copy_out(i, args.output[team.get_rank_at(i)]);
}

// Ring: every rank forwards the block that it last received to the next rank.
// n - 1 exchanges, with two neighbours only; n - 1 blocks sent.
Task all_gather_ring(Step& step, const CollectiveArgs& args) {
  const Team& team = args.topology.all_ranks;
  for (int i = 0; i < team.size() - 1; ++i) {
    const Bytes block = args.output[team.get_rank_at(-i)];
    step.send(team.get_rank_at(1), i == 0 ? args.input.buffer : block, block.data());
    step.receive(team.get_rank_at(-1), args.output[team.get_rank_at(-i - 1)]);
    co_await step;
  }
}

}  // namespace

Task all_gather(Step& step, const CollectiveArgs& args) {
  // Beyond the cache, zero copy would read each block from memory once per rank instead of once.
  if (args.call.store_hint == kernels::StoreHint::cached && ZeroCopyCall::can_export(step, args))
    return all_gather_zero_copy(step, args);
  const auto algorithm = selection::select_block_algorithm(
      args.topology.all_ranks, args.output.get_total_bytes(), step.get_chunk_bytes());
  if (algorithm == selection::BlockAlgorithm::direct) return all_gather_direct(step, args);
  if (algorithm == selection::BlockAlgorithm::ring) return all_gather_ring(step, args);
  return all_gather_bruck(step, args);
}

}  // namespace unisono::collectives
