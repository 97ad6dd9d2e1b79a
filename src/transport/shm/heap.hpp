// The memory behind Group::allocate(), which the other ranks of the host can map.
#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "os/fork.hpp"
#include "os/sparse_memory.hpp"
#include "transport/buffer_exporter.hpp"

namespace unisono::shm {

/// Freed blocks are reused, since faulting in pages costs more than the collective that fills them.
class Heap final : public ExportableHeap, public std::enable_shared_from_this<Heap> {
 public:
  explicit Heap(std::unique_ptr<os::SparseMemory> memory) : memory_(std::move(memory)) {}

  std::shared_ptr<std::byte> allocate(std::size_t size) override {
    if (size > os::SparseMemory::capacity) return nullptr;
    // An empty block would have the same offset as the next one.
    size = round_up(std::max<std::size_t>(size, 1), os::SparseMemory::page);
    std::unique_lock lock(mutex_);
    const auto is_large_enough = [&](const auto& entry) { return entry.second >= size; };
    const auto range = std::ranges::find_if(free_ranges_, is_large_enough);
    base_ = memory_->map();
    if (base_ == nullptr || range == free_ranges_.end()) return nullptr;
    const std::size_t offset = range->first;
    if (!memory_->commit(offset + size)) return nullptr;
    if (range->second > size) free_ranges_.emplace(offset + size, range->second - size);
    free_ranges_.erase(range);
    blocks_.emplace(offset, Block{size});
    lock.unlock();  // If the shared_ptr's constructor throws, it calls the deleter.
    const auto deleter = [self = shared_from_this(), offset](auto*) { self->free_block(offset); };
    return {base_ + offset, deleter};
  }

  /// A lock-free range check, with rare false positives.
  [[nodiscard]] bool may_contain(const std::byte* address) const {
    const auto base = reinterpret_cast<std::uintptr_t>(base_.load(std::memory_order_relaxed));
    return base != 0 &&
           reinterpret_cast<std::uintptr_t>(address) - base < os::SparseMemory::capacity;
  }
  std::optional<std::uint64_t> find_offset(ConstBytes bytes) override {
    const std::lock_guard lock(mutex_);
    const Block* block = find_block(bytes);
    if (block == nullptr || block->is_private) return std::nullopt;
    return bytes.data() - base_;
  }
  /// Makes the pages of `bytes` private. Their block is never exported or reused again.
  void make_private(Bytes bytes) {
    const std::lock_guard lock(mutex_);
    Block* block = find_block(bytes);
    if (block == nullptr || bytes.empty()) return;
    block->is_private = true;
    constexpr std::size_t page = os::SparseMemory::page;
    const auto offset = static_cast<std::size_t>(bytes.data() - base_);
    const std::size_t first = offset / page * page;
    memory_->make_private({base_ + first, round_up(offset + bytes.size(), page) - first});
  }

 private:
  struct Block {
    std::size_t size;
    bool is_private = false;
  };

  void free_block(std::size_t offset) {
    if (fork_.is_forked()) return;  // Another thread may have held the lock.
    const std::lock_guard lock(mutex_);
    const Block block = blocks_.extract(offset).mapped();
    if (block.is_private) return;
    auto range = free_ranges_.emplace(offset, block.size).first;
    const auto merge_with_next = [&](auto entry) {
      if (const auto next = free_ranges_.extract(entry->first + entry->second))
        entry->second += next.mapped();
    };
    merge_with_next(range);
    if (range != free_ranges_.begin()) merge_with_next(--range);
  }
  /// The block that contains `bytes`, or null.
  Block* find_block(ConstBytes bytes) {
    if (!may_contain(bytes.data())) return nullptr;
    const auto offset = static_cast<std::size_t>(bytes.data() - base_);
    const auto successor = blocks_.upper_bound(offset);
    if (successor == blocks_.begin()) return nullptr;
    auto& [block_offset, block] = *std::prev(successor);
    return offset + bytes.size() <= block_offset + block.size ? &block : nullptr;
  }

  const os::ForkGuard fork_;
  std::atomic<std::byte*> base_{nullptr};
  std::mutex mutex_;
  std::unique_ptr<os::SparseMemory> memory_;
  std::map<std::size_t, Block> blocks_;
  std::map<std::size_t, std::size_t> free_ranges_{{0, os::SparseMemory::capacity}};
};

}  // namespace unisono::shm
