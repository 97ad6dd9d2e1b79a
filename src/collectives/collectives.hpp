// The arguments and entry points of the collectives. algorithms/ has one file per collective.
#pragma once

#include "collectives/step.hpp"
#include "collectives/topology.hpp"

namespace unisono {

/// A buffer split by rank: `buffer` in equal blocks of `block_bytes`, or else separate `blocks`.
template <class Byte>
struct BlockList {
  [[nodiscard]] std::span<Byte> operator[](int rank) const {
    return blocks.empty() ? buffer.subspan(rank * block_bytes, block_bytes) : blocks[rank];
  }

  [[nodiscard]] std::size_t get_max_block_bytes() const {
    std::size_t size = block_bytes;
    for (const auto& block : blocks) size = std::max(size, block.size());
    return size;
  }

  [[nodiscard]] std::size_t get_total_bytes() const {
    std::size_t size = buffer.size();
    for (const auto& block : blocks) size += block.size();
    return size;
  }

  std::span<Byte> buffer = {};
  std::size_t block_bytes = 0;
  std::vector<std::span<Byte>> blocks = {};
};

/// Validated arguments. Inputs and outputs are either disjoint or exactly in place.
struct CollectiveArgs {
  // An aggregate would first be zeroed with a string instruction, which has a high startup cost.
  CollectiveArgs(Collective& collective, const Topology& hosts, Tree& scratch)
      : call(collective), topology(hosts), signature(collective.signature), tree(scratch) {}

  /// For an algorithm that accesses the buffers directly or transfers from temporary memory. A slow
  /// Staging loads all buffers now, and is not notified of later steps.
  void stage_all_buffers(Step& step) const {
    if (!call.staging || !call.staging->is_slow()) return;
    const auto stage_blocks = [&](const auto& list) {
      call.staging->reach(list.buffer);
      for (const auto& block : list.blocks) call.staging->reach(block);
    };
    if (!input_is_copied) stage_blocks(input);
    stage_blocks(output);
    // Step::begin() reads call.staging, so restart the step with it unset.
    auto staging = std::exchange(call.staging, nullptr);
    step.begin(call);
    call.staging = std::move(staging);
  }

  Collective& call;
  const Topology& topology;
  const Signature& signature;
  Tree& tree;  // Reused across calls to avoid allocation.
  BlockList<const std::byte> input;
  BlockList<std::byte> output;
  std::span<float> residual;  // Of a quantized reduction.
  bool input_is_copied = false;
  bool stages_segments = false;  // See Staging::try_use_segments().
};

namespace collectives {

#define UNISONO_DECLARE(name, ...) Task name(Step& step, const CollectiveArgs& args);
UNISONO_COLLECTIVES(UNISONO_DECLARE)
#undef UNISONO_DECLARE

#define UNISONO_ENTRY_POINT(name, ...) &(name),
/// Indexed by CallKind.
inline constexpr std::array entry_points{UNISONO_COLLECTIVES(UNISONO_ENTRY_POINT)};
#undef UNISONO_ENTRY_POINT
static_assert(entry_points.size() == collective_count);

}  // namespace collectives
}  // namespace unisono
