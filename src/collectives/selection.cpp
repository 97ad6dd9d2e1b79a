#include "collectives/selection.hpp"

#include <algorithm>
#include <bit>

namespace unisono::selection {
namespace {

// Over TCP, a small message to every rank is faster than log2(n) rounds up to this many ranks.
constexpr int max_direct_tcp_small = 8;
// Beyond this many ranks, filling all sockets at once is slower than a ring.
constexpr int max_direct_tcp_large = 16;

// Shared-memory messages are cheaper, but n ranks still send n * n of them.
constexpr int max_direct_shm = 16;

// One-shot saves one exchange over two-shot, but every rank reads every other rank's whole buffer.
// These are the byte counts that can be read in the time of one exchange.
constexpr std::size_t shm_exchange_bytes = 16 * KiB;
constexpr std::size_t tcp_exchange_bytes = 128 * KiB;
// The bandwidth-delay product of a gigabit link. Below it, latency dominates.
constexpr std::size_t tcp_small_bytes = 32 * KiB;

// Up to this many chunks, a large ring is latency-bound. This also limits the temporary copy that
// the log-round algorithms need to 1 MiB.
constexpr std::size_t max_log_rounds_chunks = 16;

}  // namespace

ChunkConfig select_chunk_config(const Topology& topology) {
  const auto rank_count = static_cast<std::size_t>(topology.size());
  const std::size_t fan_out = std::min<std::size_t>(rank_count, max_direct_tcp_large);
  std::size_t max_host_size = 1;
  for (const auto& host : topology.hosts) max_host_size = std::max(max_host_size, host.size());

  // Large chunks save TCP system calls. In shared memory, four chunks per peer must fit the slot
  // pool, and a chunk with its source and destination must fit a core's private cache.
  std::size_t chunk_bytes = std::min(max_payload_bytes, std::bit_floor(MiB / fan_out));
  if (max_host_size > 1) {
    chunk_bytes = std::min(
        {chunk_bytes, max_slot_chunk_bytes, std::bit_floor(slot_pool_bytes / (4 * max_host_size))});
  }
  return {.chunk_bytes = chunk_bytes,
          .credit_window_bytes =
              std::max(8 * chunk_bytes, topology.all_ranks.is_intra_node ? 0 : 4 * MiB / fan_out)};
}

bool requires_single_step(const Signature& signature) {
  return signature.op == ReduceOp::average &&
         (!is_floating(signature.type) || signature.type == DataType::float16);
}

AllReduce select_all_reduce(const Team& team, const Signature& signature, std::size_t bytes,
                            std::size_t chunk_bytes) {
  const bool is_single_step = requires_single_step(signature);
  const auto peer_count = static_cast<std::size_t>(team.size() - 1);
  if (!team.is_intra_node && !is_single_step && team.size() > max_direct_tcp_small) {
    if (bytes <= tcp_small_bytes) return AllReduce::recursive_doubling;
    const BlockAlgorithm algorithm = select_block_algorithm(team, bytes, chunk_bytes);
    if (algorithm == BlockAlgorithm::log_rounds) return AllReduce::halving_doubling;
    if (algorithm == BlockAlgorithm::ring) return AllReduce::ring;
  }
  if (!is_single_step && uses_log_rounds(team) && team.is_intra_node && bytes <= shm_exchange_bytes)
    return AllReduce::recursive_doubling;
  // For two local ranks, both algorithms move the same bytes between cores. Two-shot halves the
  // arithmetic, which takes twice as long for 16-bit floats and dominates while data is cached.
  const bool is_compute_bound =
      is_floating(signature.type) && size_of(signature.type) == 2 && bytes <= 2 * chunk_bytes;
  const std::size_t read_bytes = bytes * peer_count;
  if (team.is_intra_node) {
    if (peer_count == 1 && !is_compute_bound) return AllReduce::one_shot;
    return read_bytes <= shm_exchange_bytes ? AllReduce::one_shot : AllReduce::two_shot;
  }
  const std::size_t extra_bytes = read_bytes - 2 * read_bytes / (peer_count + 1);
  const bool is_small = read_bytes <= tcp_exchange_bytes && extra_bytes <= tcp_small_bytes;
  return is_small ? AllReduce::one_shot : AllReduce::two_shot;
}

// The link idles while the first round is packed and the last unpacked, so use about 8 rounds.
// Shards grow with the buffer to keep the link busy while a rank is descheduled.
std::size_t get_quantized_shard_bytes(const Team& team, std::size_t packed_bytes,
                                      std::size_t chunk_bytes) {
  const std::size_t rank_count = team.ranks.size();
  return std::min(
      {chunk_bytes, std::max(tcp_small_bytes, packed_bytes / rank_count / 8), MiB / rank_count});
}

int get_leader_count(const Topology& topology, const Signature& signature, std::size_t bytes) {
  const auto host_count = static_cast<int>(topology.hosts.size());
  if (host_count == 1 || host_count == topology.size() || requires_single_step(signature)) return 0;
  return bytes <= tcp_small_bytes ? 1 : topology.min_host_size;
}

// A small message pays one latency per tree level. A large one is pipelined through all levels at
// the link bandwidth divided by the fan-out, once it has enough chunks to fill the chain.
int get_tree_fan_out(const Topology& topology, std::size_t bytes) {
  if (bytes <= tcp_small_bytes) return max_direct_tcp_small;
  return bytes >= topology.hosts.size() * max_payload_bytes ? 1 : 2;
}

BlockAlgorithm select_block_algorithm(const Team& team, std::size_t bytes,
                                      std::size_t chunk_bytes) {
  if (!team.is_intra_node && team.size() > max_direct_tcp_large) {
    return bytes <= max_log_rounds_chunks * chunk_bytes ? BlockAlgorithm::log_rounds
                                                        : BlockAlgorithm::ring;
  }
  const bool is_small = bytes <= (team.is_intra_node ? shm_exchange_bytes : tcp_small_bytes);
  return is_small && uses_log_rounds(team) ? BlockAlgorithm::log_rounds : BlockAlgorithm::direct;
}

bool uses_log_rounds(const Team& team) {
  return team.size() > (team.is_intra_node ? max_direct_shm : max_direct_tcp_small);
}

}  // namespace unisono::selection
