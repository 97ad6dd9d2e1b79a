// Bruck's reduce-scatter and all-gather: ceil(log2 n) exchanges for any rank count n. Each rank
// sends n - 1 blocks in total, as in a ring, but needs a temporary copy of all n.
#pragma once

#include "collectives/collectives.hpp"

namespace unisono::collectives {

/// All blocks in ring order from this rank's, so that each exchange is one contiguous range.
class BruckBuffer {
 public:
  /// `get_block(index)` returns the block of the rank at that index in the team.
  template <class GetBlock>
  BruckBuffer(const Team& team, GetBlock get_block) : offsets_(team.ranks.size() + 1) {
    for (int i = 0; i < team.size(); ++i) {
      offsets_[i + 1] = offsets_[i] + get_block(team.get_index_at(i)).size();
    }
    memory_.resize(offsets_.back());
  }

  /// The blocks of `count` ranks, starting `offset` positions after this rank in the ring.
  Bytes get_blocks(int offset, int count = 1) {
    return Bytes(memory_).subspan(offsets_[offset], offsets_[offset + count] - offsets_[offset]);
  }

  void copy_in(int offset, ConstBytes block) {
    copy_bytes(get_blocks(offset).data(), block.data(), block.size());
  }
  void copy_out(int offset, Bytes block) {
    copy_bytes(block.data(), get_blocks(offset).data(), block.size());
  }

 private:
  std::vector<std::size_t> offsets_;
  std::vector<std::byte> memory_;
};

/// Reduces `data` across the team, and leaves this rank's result in block 0.
Task reduce_by_halving(Step& step, const Team& team, BruckBuffer& data, Stage stage);
/// Given this rank's data in block 0, fills in the other blocks.
Task gather_by_doubling(Step& step, const Team& team, BruckBuffer& data);

}  // namespace unisono::collectives
