// In the costs below, n is the number of ranks and B the bytes of the buffer.
#include <bit>

#include "collectives/algorithms/bruck.hpp"
#include "collectives/algorithms/two_shot.hpp"
#include "collectives/segments.hpp"
#include "collectives/selection.hpp"
#include "collectives/zero_copy_call.hpp"

namespace unisono::collectives {
namespace {

// One-shot: every rank sends its buffer to all others, and reduces all buffers in rank order.
// One exchange; (n - 1) B sent over TCP, B written to shared memory.
Task all_reduce_one_shot(Step& step, const Team& team, Operands data, Stage stage) {
  if (!team.other_ranks.empty()) step.contribute(team.other_ranks, data.input, stage);
  step.reduce({.from = team.ranks,
               .local_input = data.input,
               .output = data.output.data(),
               .stage = stage});
  if (!team.other_ranks.empty()) step.order_after_send();
  co_await step;
}

// The shards of all_reduce_two_shot(), reduced directly from the links.
struct ExactShards {
  static constexpr bool is_encoded = false;

  [[nodiscard]] std::size_t get_round_count() const { return divide_up(data.size(), round_bytes); }
  [[nodiscard]] Operands get_shard(std::size_t round, int offset) const {
    return data.get_slice(round * round_bytes, round_bytes)
        .get_shard(team.get_index_at(offset), team.size());
  }
  Bytes get_result(std::size_t round, int offset) const { return get_shard(round, offset).output; }
  void send_operand(Step& step, std::size_t round, int offset) const {
    step.contribute(team.get_rank_at(offset), get_shard(round, offset).input, stage);
  }
  void reduce_and_send(Step& step, std::size_t round) const {
    const Operands shard = get_shard(round, 0);
    step.reduce({team.ranks, shard.input, shard.output.data(), team.other_ranks, stage});
  }

  const Team& team;
  Operands data;
  Stage stage;
  std::size_t round_bytes;
};

// Recursive doubling: in round k a rank exchanges its partial result with the rank 2^k away. Ranks
// beyond the largest power of two first send their input to a partner, which returns the result.
// log2(n) exchanges of B, and two more steps if n is not a power of two.
Task all_reduce_recursive_doubling(Step& step, const Team& team, Operands data, Stage stage) {
  const auto power_of_two = static_cast<int>(std::bit_floor(static_cast<unsigned>(team.size())));
  if (team.index >= power_of_two) {
    step.contribute(team.get_rank_at(-power_of_two), data.input, stage);
    co_await step;
    step.receive(team.get_rank_at(-power_of_two), data.output);
    co_await step;
    co_return;
  }
  const Ranks extra_rank = slice(std::span(team.ranks), team.index + power_of_two, 1);
  ConstBytes partial = data.input;
  if (!extra_rank.empty()) {
    const std::array pair{team.ranks[team.index], extra_rank[0]};
    const Stage first_step{.is_first = stage.is_first, .is_last = false};
    step.reduce({pair, partial, data.output.data(), {}, first_step});
    co_await step;
    partial = data.output;
    stage.is_first = false;
  }
  for (int distance = 1; distance < power_of_two; distance *= 2) {
    const std::array pair{team.ranks[team.index & ~distance], team.ranks[team.index | distance]};
    const bool is_last_round = 2 * distance == power_of_two;
    step.contribute(team.ranks[team.index ^ distance], partial, stage);
    step.reduce({.from = pair,
                 .local_input = partial,
                 .output = data.output.data(),
                 .to = is_last_round ? extra_rank : Ranks(),
                 .stage = {.is_first = stage.is_first, .is_last = is_last_round && stage.is_last}});
    step.order_after_send();
    co_await step;
    partial = data.output;
    stage.is_first = false;
  }
}

// Halving-doubling (Rabenseifner): Bruck's reduce-scatter, then Bruck's all-gather.
// 2 ceil(log2 n) exchanges; 2 B (n - 1) / n sent.
Task all_reduce_halving_doubling(Step& step, const CollectiveArgs& args, const Team& team,
                                 Operands data, Stage stage) {
  args.stage_all_buffers(step);
  const int n = team.size();
  BruckBuffer shards(team, [&](int index) { return data.get_shard(index, n).input; });
  for (int i = 0; i < n; ++i) shards.copy_in(i, data.get_shard(team.get_index_at(i), n).input);
  co_await reduce_by_halving(step, team, shards, stage);
  co_await gather_by_doubling(step, team, shards);
  for (int i = 0; i < n; ++i) shards.copy_out(i, data.get_shard(team.get_index_at(i), n).output);
}

// Ring: a reduce-scatter in which each shard circles the ring accumulating inputs, then an
// all-gather. 2 (n - 1) exchanges, with two neighbours only; 2 B (n - 1) / n sent.
Task all_reduce_ring(Step& step, const Team& team, Operands data, Stage stage) {
  const int n = team.size();
  const int next = team.get_rank_at(1);
  const int previous = team.get_rank_at(-1);
  const std::array<int, 2> pair{previous, team.get_rank_at(0)};
  const auto get_shard = [&](int offset) { return data.get_shard(team.get_index_at(offset), n); };
  for (int i = 0; i < n - 1; ++i) {
    if (i == 0) {
      step.contribute(next, get_shard(0).input, stage);
    } else {
      step.send(next, get_shard(-i).output);
    }
    step.reduce({.from = pair,
                 .local_input = get_shard(-i - 1).input,
                 .output = get_shard(-i - 1).output.data(),
                 .stage = {.is_first = stage.is_first, .is_last = i == n - 2 && stage.is_last}});
    co_await step;
  }
  for (int i = 0; i < n - 1; ++i) {
    step.send(next, get_shard(1 - i).output);
    step.receive(previous, get_shard(-i).output);
    co_await step;
  }
}

Task all_reduce_flat(Step& step, const CollectiveArgs& args, const Team& team, Operands data,
                     Stage stage) {
  if (args.signature.quantized && team.size() > 1) {
    return all_reduce_quantized(step, args, team, data.input, data.output);
  }
  switch (selection::select_all_reduce(team, args.signature, data.size(), step.get_chunk_bytes())) {
    case selection::AllReduce::one_shot:
      return all_reduce_one_shot(step, team, data, stage);
    case selection::AllReduce::two_shot:
      return all_reduce_two_shot(
          step, team, ExactShards{team, data, stage, team.size() * step.get_chunk_bytes()});
    case selection::AllReduce::recursive_doubling:
      return all_reduce_recursive_doubling(step, team, data, stage);
    case selection::AllReduce::halving_doubling:
      return all_reduce_halving_doubling(step, args, team, data, stage);
    default:
      return all_reduce_ring(step, team, data, stage);
  }
}

// Hierarchical: the first `leader_count` ranks of each host each reduce one shard within the host,
// all-reduce it across hosts, and broadcast it within the host. Inter-host traffic does not depend
// on the ranks per host. Segments keep the data in the cache between the three phases.
Task all_reduce_hierarchical(Step& step, const CollectiveArgs& args, Operands data,
                             int leader_count) {
  const Topology& topology = args.topology;
  const Team& host = topology.intra_node;
  // Quantization shrinks the data about fourfold, so both sizes send about 1 MiB.
  const std::size_t shard_bytes = args.signature.quantized ? 4 * MiB : MiB;
  const std::size_t segment_bytes = leader_count * topology.hosts.size() * shard_bytes;
  std::size_t offset = 0;
  do {
    const Operands segment = data.get_slice(offset, segment_bytes);
    const Operands local = segment.get_shard(host.index, leader_count);
    const bool is_leader = host.index < leader_count;
    for (int i = 0; i < leader_count; ++i) {
      if (i != host.index) step.contribute(host.ranks[i], segment.get_shard(i, leader_count).input);
    }
    if (is_leader)
      step.reduce({host.ranks, local.input, local.output.data(), {}, {.is_last = false}});
    co_await step;
    if (is_leader) {
      const Operands partial{local.output, local.output};
      const Stage later_stage{.is_first = false};
      co_await all_reduce_flat(step, args, topology.inter_node, partial, later_stage);
      step.send(host.other_ranks, local.output);
    }
    for (int i = 0; i < leader_count; ++i) {
      if (i != host.index) step.receive(host.ranks[i], segment.get_shard(i, leader_count).output);
    }
    co_await step;
    offset += segment_bytes;
  } while (offset < data.size());
}

Task all_reduce_segment(Step& step, const CollectiveArgs& args, Operands data) {
  const int leader_count = selection::get_leader_count(args.topology, args.signature, data.size());
  if (leader_count != 0) return all_reduce_hierarchical(step, args, data, leader_count);
  return all_reduce_flat(step, args, args.topology.all_ranks, data, {});
}

// Zero-copy: each rank reduces one shard directly from the exported inputs into all ranks' outputs.
// Two exchanges of a few bytes. Where a rank may not write to its peers, they read its result
// instead, which takes a third exchange.
Task all_reduce_zero_copy(Step& step, const CollectiveArgs& args) {
  const Operands data{args.input.buffer, args.output.buffer};
  const Team& team = args.topology.all_ranks;
  ZeroCopyCall call(step, args);
  co_await ZeroCopyCall::exchange_handles(step, call, data.output);
  if (!call.is_exported()) {
    co_await run_elementwise(step, args, all_reduce_segment);
    co_return;
  }
  const auto get_shard = [&](int rank) { return data.get_shard(rank, team.size()).output; };
  const auto get_offset = [&](int rank) {
    return static_cast<std::size_t>(get_shard(rank).data() - data.output.data());
  };
  co_await ZeroCopyCall::reduce(step, call, get_offset(team.index), get_shard(team.index));
  co_await ZeroCopyCall::synchronize(step);
  if (!call.writes_outputs()) {
    for (const int rank : team.other_ranks) {
      co_await ZeroCopyCall::copy(step, call, rank, &ExportHandle::output_offset, get_offset(rank),
                                  get_shard(rank));
    }
    co_await ZeroCopyCall::synchronize(step);
  }
  call.release_export();
}

}  // namespace

Task all_reduce(Step& step, const CollectiveArgs& args) {
  if (ZeroCopyCall::can_export(step, args)) return all_reduce_zero_copy(step, args);
  return run_elementwise(step, args, all_reduce_segment);
}

}  // namespace unisono::collectives
