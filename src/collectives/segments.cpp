#include "collectives/segments.hpp"

namespace unisono::collectives {

Task run_segments(Step& step, const CollectiveArgs& args, SegmentAlgorithm& algorithm) {
  const Operands data{args.input.buffer, args.output.buffer};
  const std::size_t segment_bytes = selection::get_segment_bytes(args.topology);
  for (std::size_t offset = 0; offset < data.size(); offset += segment_bytes) {
    Operands segment = data.get_slice(offset, segment_bytes);
    if (args.stages_segments) {
      std::byte* memory = args.call.staging->begin_segment(offset, segment.size());
      segment = {{memory, segment.input.size()}, {memory, segment.output.size()}};
    }
    co_await algorithm(step, args, segment);
    if (args.stages_segments) args.call.staging->end_segment(offset, segment.size());
  }
}

}  // namespace unisono::collectives
