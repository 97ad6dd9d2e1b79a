// Allocates the slots of a segment, and counts the readers of each.
#pragma once

#include <algorithm>
#include <vector>

#include "transport/shm/segment.hpp"

namespace unisono::shm {

/// Slots are freed in any order, so a slow reader blocks only the slots that it has not read.
class SlotPool {
 public:
  SlotPool(std::size_t begin, std::size_t size)
      : begin_(begin), end_(begin + size), next_offset_(begin) {}

  /// The offset of a free slot. The next call frees it again unless add_reader() is called first.
  std::optional<std::size_t> reserve(std::size_t size) {
    std::erase_if(slots_, [](const Slot& slot) { return slot.reader_count == 0; });
    size = round_up(size, cache_line_bytes);
    const auto offset = reserve_first_fit(next_offset_, size);
    return offset ? offset : reserve_first_fit(begin_, size);
  }
  /// Adds a reader to the slot that was reserved last.
  void add_reader() { ++slots_[newest_index_].reader_count; }
  void remove_reader(std::size_t offset) {
    --std::ranges::lower_bound(slots_, offset, {}, &Slot::begin)->reader_count;
  }

 private:
  struct Slot {
    std::size_t begin;
    std::size_t end;
    std::uint32_t reader_count;
  };

  std::optional<std::size_t> reserve_first_fit(std::size_t start, std::size_t size) {
    auto successor = slots_.begin();
    for (; successor != slots_.end() && successor->begin < start + size; ++successor)
      start = std::max(start, successor->end);
    if (start + size > end_) return std::nullopt;
    newest_index_ = static_cast<std::size_t>(successor - slots_.begin());
    slots_.insert(successor, {start, start + size, 0});
    next_offset_ = start + size;
    return start;
  }

  std::size_t begin_;
  std::size_t end_;
  std::size_t next_offset_;
  std::vector<Slot> slots_;  // In order of offset.
  std::size_t newest_index_ = 0;
};

}  // namespace unisono::shm
