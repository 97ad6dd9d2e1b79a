// Algorithm selection. It depends only on values that are identical on all ranks.
#pragma once

#include "collectives/topology.hpp"
#include "protocol/signature.hpp"

namespace unisono::selection {

struct ChunkConfig {
  std::size_t chunk_bytes;
  std::size_t credit_window_bytes;
};

/// Below this size, zero copy saves less than its second exchange costs.
inline constexpr std::size_t min_zero_copy_bytes = 32 * KiB;
/// Below this size, the root of a broadcast gains more by not waiting for the other ranks.
inline constexpr std::size_t min_zero_copy_broadcast_bytes = 256 * KiB;

/// The size of a segment: large enough that draining the pipeline after each costs little. Within a
/// host, it is small enough that a staged segment stays in the cache.
inline std::size_t get_segment_bytes(const Topology& topology) {
  const int min_count = topology.all_ranks.is_intra_node ? 2 : 16;
  return static_cast<std::size_t>(std::max(min_count, topology.size())) * 2 * MiB;
}

/// Whether a call runs in segments. Quantization depends on the whole size.
inline bool is_segmented(const Topology& topology, const Signature& signature, std::size_t bytes) {
  using enum CallKind;
  return bytes > 3 * get_segment_bytes(topology) && !signature.quantized &&
         (signature.kind == all_reduce || signature.kind == broadcast || signature.kind == reduce);
}

/// Whether a call uses zero copy, provided that the ranks can export their buffers.
/// premultiplied_sum is excluded because a rank does not know the other ranks' factors.
inline bool allows_zero_copy(const Team& team, const Signature& signature, std::size_t bytes) {
  const bool is_broadcast = signature.kind == CallKind::broadcast;
  return bytes >= (is_broadcast ? min_zero_copy_broadcast_bytes : min_zero_copy_bytes) &&
         team.is_intra_node && team.size() > 1 && !signature.quantized &&
         signature.op != ReduceOp::premultiplied_sum;
}

ChunkConfig select_chunk_config(const Topology& topology);

/// Whether all inputs must be combined in one step: a partial sum of integers or of float16 can
/// overflow where the average does not.
bool requires_single_step(const Signature& signature);

enum class AllReduce : std::uint8_t {
  one_shot,
  two_shot,
  recursive_doubling,
  halving_doubling,
  ring
};

AllReduce select_all_reduce(const Team& team, const Signature& signature, std::size_t bytes,
                            std::size_t chunk_bytes);
/// The maximum packed bytes that one rank reduces per round of a quantized all_reduce.
std::size_t get_quantized_shard_bytes(const Team& team, std::size_t packed_bytes,
                                      std::size_t chunk_bytes);
/// The number of ranks per host that use the network in an all_reduce, or 0 for a flat algorithm.
int get_leader_count(const Topology& topology, const Signature& signature, std::size_t bytes);

/// For broadcast and reduce.
int get_tree_fan_out(const Topology& topology, std::size_t bytes);

/// The algorithm of all_gather and reduce_scatter. `bytes` is the total of all blocks.
enum class BlockAlgorithm : std::uint8_t { direct, log_rounds, ring };
BlockAlgorithm select_block_algorithm(const Team& team, std::size_t bytes, std::size_t chunk_bytes);

/// Whether small messages take log2(n) rounds instead of going directly to every rank.
bool uses_log_rounds(const Team& team);

}  // namespace unisono::selection
