// The prefix reductions. In the costs below, n is the number of ranks and B the bytes of the
// buffer.
#include "collectives/collectives.hpp"

namespace unisono::collectives {
namespace {

/// An inclusive scan over the ranks from `first_rank` to the last.
struct Prefix {
  int first_rank;
  int rank;
  int rank_count;
  ConstBytes input;
  Bytes output;
};

// Pipelined chain: each rank combines its predecessor's result with its input, and forwards each
// chunk. n - 1 latencies; B sent.
Task scan_chain(Step& step, Prefix prefix) {
  const int next_rank = prefix.rank + 1;
  const Ranks targets = next_rank < prefix.rank_count ? Ranks(next_rank) : Ranks();
  if (prefix.rank == prefix.first_rank) {
    step.send(targets, prefix.input, prefix.output.data());
  } else {
    step.reduce(
        {std::array{prefix.rank - 1, prefix.rank}, prefix.input, prefix.output.data(), targets});
  }
  co_await step;
}

// Recursive doubling: in round k a rank sends its partial result to the rank 2^k ahead.
// ceil(log2 n) latencies; B sent in each.
Task scan_recursive_doubling(Step& step, Prefix prefix) {
  ConstBytes partial = prefix.input;
  for (int distance = 1; distance < prefix.rank_count - prefix.first_rank; distance *= 2) {
    if (prefix.rank + distance < prefix.rank_count) step.send(prefix.rank + distance, partial);
    if (prefix.rank - distance >= prefix.first_rank) {
      step.reduce({std::array{prefix.rank - distance, prefix.rank}, partial, prefix.output.data()});
      step.order_after_send();
      partial = prefix.output;
    }
    co_await step;
  }
  if (prefix.rank == prefix.first_rank) step.send({}, prefix.input, prefix.output.data());
  co_await step;
}

// A single chunk cannot be pipelined.
Task scan_from_rank(Step& step, const Prefix& prefix) {
  const bool is_small = prefix.input.size() <= step.get_chunk_bytes();
  return is_small && prefix.rank_count - prefix.first_rank > 2
             ? scan_recursive_doubling(step, prefix)
             : scan_chain(step, prefix);
}

}  // namespace

Task scan(Step& step, const CollectiveArgs& args) {
  args.stage_all_buffers(step);
  return scan_from_rank(
      step, {0, args.topology.rank, args.topology.size(), args.input.buffer, args.output.buffer});
}

// Every input moves to the next rank, and all ranks but the first scan what they received.
Task exclusive_scan(Step& step, const CollectiveArgs& args) {
  args.stage_all_buffers(step);
  const int rank = args.topology.rank;
  const int rank_count = args.topology.size();
  const Bytes output = args.output.buffer;
  if (rank + 1 < rank_count) step.send(rank + 1, args.input.buffer);
  if (rank > 0) {
    step.receive(rank - 1, output);
    step.order_after_send();
  }
  co_await step;
  if (rank > 0 && rank_count > 2)
    co_await scan_from_rank(step, {1, rank, rank_count, output, output});
}

}  // namespace unisono::collectives
