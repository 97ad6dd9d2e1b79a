// The two-shot pipeline, shared by the exact and the quantized all_reduce.
#pragma once

#include "collectives/collectives.hpp"

namespace unisono::collectives {

/// Two-shot: every rank sends shard r to rank r, which reduces it and sends the result to all.
/// Two exchanges; 2 B (n - 1) / n sent for n ranks and B bytes. The buffer is processed in rounds
/// of at most one chunk per rank, so that it stays in the cache. Three rounds are in flight, so
/// each phase consumes data that was sent one iteration earlier. `shards` addresses a shard by its
/// round and its owner's offset in the ring.
template <class Shards>
Task all_reduce_two_shot(Step& step, const Team& team, Shards shards) {
  const int n = team.size();
  const std::size_t round_count = shards.get_round_count();
  for (std::size_t round = 0; round < round_count + 2; ++round) {
    if (round < round_count) {
      for (int i = 1; i < n; ++i) shards.send_operand(step, round, i);
      co_await step;
    }
    if (round >= 1 && round <= round_count) {
      if constexpr (Shards::is_encoded) {  // Otherwise receiving is fused with the reduction.
        shards.receive_operands(step, round - 1);
        co_await step;
      }
      shards.reduce_and_send(step, round - 1);
      co_await step;
      if constexpr (Shards::is_encoded) shards.decode_result(round - 1, 0);
    }
    if (round >= 2) {
      for (int i = 1; i < n; ++i)
        step.receive(team.get_rank_at(-i), shards.get_result(round - 2, -i));
      co_await step;
      if constexpr (Shards::is_encoded) {
        for (int i = 1; i < n; ++i) shards.decode_result(round - 2, -i);
      }
    }
  }
}

/// `output` is all or part of `args.output`, and `input` is this rank's operand for that part.
Task all_reduce_quantized(Step& step, const CollectiveArgs& args, const Team& team,
                          ConstBytes input, Bytes output);

}  // namespace unisono::collectives
