// Runs a large element-wise collective segment by segment, so that a Staging needs memory for only
// one segment. All ranks do so, whether or not they stage their buffers.
#pragma once

#include "collectives/collectives.hpp"
#include "collectives/selection.hpp"

namespace unisono::collectives {

/// Corresponding parts of a call's input and output. Either is empty on a rank that has none.
struct Operands {
  ConstBytes input;
  Bytes output;

  [[nodiscard]] std::size_t size() const { return std::max(input.size(), output.size()); }

  [[nodiscard]] Operands get_slice(std::size_t offset, std::size_t bytes) const {
    return {slice(input, offset, bytes), slice(output, offset, bytes)};
  }

  /// Shard `index` of `count`. Boundaries are multiples of 64 bytes, which no element straddles.
  [[nodiscard]] Operands get_shard(int index, int count) const {
    const std::size_t shard_bytes = round_up(divide_up(size(), count), 64);
    return get_slice(index * shard_bytes, shard_bytes);
  }
};

using SegmentAlgorithm = Task(Step& step, const CollectiveArgs& args, Operands data);

Task run_segments(Step& step, const CollectiveArgs& args, SegmentAlgorithm& algorithm);

/// Runs `algorithm` on each segment of the call's buffers, or once if the call is not segmented.
inline Task run_elementwise(Step& step, const CollectiveArgs& args, SegmentAlgorithm& algorithm) {
  if (selection::is_segmented(args.topology, args.signature, args.call.bytes))
    return run_segments(step, args, algorithm);
  return algorithm(step, args, {args.input.buffer, args.output.buffer});
}

}  // namespace unisono::collectives
