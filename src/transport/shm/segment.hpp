// The layout of a rank's shared memory. Except for the pair slots, only its owner writes to it.
//
//   | Control | a lane for each rank of the host | the slot pool | pair slots for each peer |
//
// A lane is a LaneHead and a ring of Cells. It carries the owner's frames to one peer.
//
// A pair slot is shared by two ranks, and owned by the one that read it last. Its cache lines are
// then in that core's cache only, so refilling it invalidates nothing, which saves up to half the
// time of an exchange. A rank that owns no pair slot sends from its pool.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>

#include "transport/link.hpp"

namespace unisono::shm {

// Apple's cores have 128-byte lines, and x86 prefetches lines in pairs.
inline constexpr std::size_t cache_line_bytes = 128;

struct Control {
  /// A random number that was also published in the store. Reading it back proves locality.
  std::uint64_t nonce;
  /// For ShmBufferExporter: the number of exports that the owner has revoked, and the offset at
  /// which it is writing to peers' buffers plus 1, or 0 if it is not writing.
  std::atomic<std::uint64_t> revocation_count;
  std::array<std::byte, cache_line_bytes - 16> padding;
  std::atomic<std::uint64_t> write_position;
  std::array<std::byte, cache_line_bytes - 8> more_padding;
  /// For CoreSeparator: the owner's processor and the time, as of its last yield.
  std::atomic<std::int64_t> yield_time;
  std::atomic<std::int32_t> yield_processor;
  std::array<std::byte, cache_line_bytes - 12> yield_padding;
  /// 0 while the owner is awake. Otherwise an even sleep id, optionally with needs_capacity_flag.
  std::atomic<std::uint32_t> sleep_state;

  static constexpr std::uint32_t needs_capacity_flag = 1;
};

struct LaneHead {
  std::atomic<std::uint32_t> released;      // How many of the peer's frames the owner has released.
  std::atomic<std::uint32_t> notice_count;  // See Link::announce_notice().
};

/// An inline frame shares its cache line with the stamp that publishes it.
struct Cell {
  /// The frame's number, counted from 1. Written last.
  std::atomic<std::uint32_t> stamp;
  /// A copy of LaneHead::released, which saves a cache miss when traffic flows both ways.
  std::uint32_t released;
  /// The offset of a non-inline payload in the sender's pool, if `pair_slot` is 0. The sender sets
  /// it to `reclaimed` before it reuses a slot that was not released.
  std::atomic<std::uint32_t> offset;
  std::uint32_t pair_slot;  // The pair slot's index plus 1.
  FrameHeader header;
  std::array<std::byte, max_inline_bytes> payload;

  /// Readable for the length of any payload, and never the offset of a slot.
  static constexpr std::uint32_t reclaimed = 0;
};

static_assert(sizeof(Cell) == 2 * cache_line_bytes && sizeof(Control) <= 2 * sizeof(Cell));
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

inline constexpr std::size_t pair_slots_per_rank = 2;
inline constexpr std::uint32_t max_cells = 64;
/// More ranks than this on one machine form several hosts, joined by TCP.
inline constexpr std::size_t max_local_ranks = 256;

class Layout {
 public:
  /// size() depends only on `world_size`, since it is fixed before the local ranks are known.
  explicit Layout(std::size_t world_size, std::size_t local_ranks = 2)
      : local_rank_count(local_ranks),
        pool_offset(
            round_up(std::min(sizeof(Cell) * (2 + world_size * (1 + max_cells)), MiB), 16 * KiB)),
        pair_area_bytes_(
            std::min((world_size - 1) * pair_slots_per_rank * max_slot_chunk_bytes, MiB)) {}

  [[nodiscard]] std::size_t size() const { return get_pair_area_offset() + pair_area_bytes_; }
  [[nodiscard]] std::uint32_t get_cell_count() const {
    const std::size_t max_count = (pool_offset / sizeof(Cell) - 2) / local_rank_count - 1;
    return std::min(static_cast<std::uint32_t>(std::bit_floor(max_count)), max_cells);
  }
  [[nodiscard]] std::size_t get_lane_offset(std::size_t reader) const {
    return sizeof(Cell) * (2 + reader * (1 + get_cell_count()));
  }
  [[nodiscard]] std::size_t get_pair_slot_bytes() const {
    return std::bit_floor(pair_area_bytes_ / (pair_slots_per_rank * (local_rank_count - 1)));
  }
  /// The offset of the pair slots that local rank `owner` provides for local rank `peer`.
  [[nodiscard]] std::size_t get_pair_slots_offset(std::size_t owner, std::size_t peer) const {
    const std::size_t peer_index = peer - (peer > owner ? 1 : 0);
    return get_pair_area_offset() + peer_index * pair_slots_per_rank * get_pair_slot_bytes();
  }

  const std::size_t local_rank_count;
  const std::size_t pool_offset;

 private:
  [[nodiscard]] std::size_t get_pair_area_offset() const { return pool_offset + slot_pool_bytes; }

  std::size_t pair_area_bytes_;
};

}  // namespace unisono::shm
