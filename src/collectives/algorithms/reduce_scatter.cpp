#include "collectives/algorithms/bruck.hpp"
#include "collectives/selection.hpp"
#include "collectives/zero_copy_call.hpp"

namespace unisono::collectives {
namespace {

// Direct: every rank sends block r to rank r, and reduces its own block in rank order.
// One exchange; n - 1 blocks sent.
Task reduce_scatter_direct(Step& step, const CollectiveArgs& args) {
  const Team& team = args.topology.all_ranks;
  for (const int rank : team.other_ranks) step.contribute(rank, args.input[rank]);
  step.reduce({team.ranks, args.input[team.index], args.output.buffer.data()});
  if (team.size() == 2) step.mark_exchange(team.other_ranks[0]);
  co_await step;
}

// Zero-copy: each rank reduces its block from the exported inputs. Two exchanges of a few bytes.
Task reduce_scatter_zero_copy(Step& step, const CollectiveArgs& args) {
  ZeroCopyCall call(step, args);
  co_await ZeroCopyCall::exchange_handles(step, call);
  if (!call.is_exported()) {
    co_await reduce_scatter_direct(step, args);
    co_return;
  }
  co_await ZeroCopyCall::reduce(step, call, args.topology.rank * args.input.block_bytes,
                                args.output.buffer);
  co_await ZeroCopyCall::synchronize(step);
  call.release_export();
}

// Bruck: the number of blocks that a rank holds halves in each of ceil(log2 n) exchanges.
Task reduce_scatter_bruck(Step& step, const CollectiveArgs& args) {
  args.stage_all_buffers(step);
  const Team& team = args.topology.all_ranks;
  BruckBuffer data(team, [&](int rank) { return args.input[rank]; });
  for (int i = 0; i < team.size(); ++i) data.copy_in(i, args.input[team.get_rank_at(i)]);
  co_await reduce_by_halving(step, team, data, Stage());
  data.copy_out(0, args.output.buffer);
}

// Ring: block r starts at rank r + 1 and accumulates inputs around the ring. Partial results have
// no buffer, so they are forwarded from link to link in segments of two chunks.
// n - 1 exchanges per segment, with two neighbours only; n - 1 blocks sent.
Task reduce_scatter_ring(Step& step, const CollectiveArgs& args) {
  const Team& team = args.topology.all_ranks;
  const int next = team.get_rank_at(1);
  const std::array<int, 2> pair{team.get_rank_at(-1), team.get_rank_at(0)};
  const std::size_t segment_bytes = 2 * step.get_chunk_bytes();
  const std::size_t max_block_bytes = args.input.get_max_block_bytes();
  std::size_t offset = 0;
  const auto get_segment = [&](int ring_offset) {
    return slice(args.input[team.get_rank_at(ring_offset)], offset, segment_bytes);
  };
  do {
    step.contribute(next, get_segment(-1));
    co_await step;
    for (int i = 2; i < team.size(); ++i) {
      step.reduce(
          {.from = pair, .local_input = get_segment(-i), .to = next, .stage = {.is_last = false}});
      co_await step;
    }
    step.reduce({pair, get_segment(0), slice(args.output.buffer, offset, segment_bytes).data()});
    co_await step;
    offset += segment_bytes;
  } while (offset < max_block_bytes);
}

}  // namespace

Task reduce_scatter(Step& step, const CollectiveArgs& args) {
  if (ZeroCopyCall::can_export(step, args)) return reduce_scatter_zero_copy(step, args);
  const auto algorithm = selection::select_block_algorithm(
      args.topology.all_ranks, args.input.get_total_bytes(), step.get_chunk_bytes());
  if (algorithm == selection::BlockAlgorithm::direct ||
      selection::requires_single_step(args.signature)) {
    return reduce_scatter_direct(step, args);
  }
  return algorithm == selection::BlockAlgorithm::log_rounds ? reduce_scatter_bruck(step, args)
                                                            : reduce_scatter_ring(step, args);
}

}  // namespace unisono::collectives
