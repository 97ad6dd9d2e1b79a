// malloc returns large blocks to the system, and faulting their pages in again takes longer than
// the collective that uses them. So a pool keeps some, and the largest get huge pages.
#include "staging/scratch.hpp"

#include <map>
#include <mutex>
#include <new>

#include "unisono/memory.hpp"

namespace unisono::python {
namespace {

constexpr std::size_t min_pooled_bytes = std::size_t{256} << 10;
// From this size on a block is a separate mapping, so the advice applies to nothing else.
constexpr std::size_t min_huge_page_bytes = std::size_t{32} << 20;
constexpr std::align_val_t scratch_alignment{64};

// No thread waits for the mutex, which may never be released in a forked child.
class ScratchPool {
 public:
  static ScratchPool& get_instance() {
    static auto* const pool = new ScratchPool;  // Calls may complete while the process exits.
    return *pool;
  }

  /// Returns null if no block has `size` bytes, after freeing the smaller ones. The pool therefore
  /// never exceeds the peak usage.
  Scratch try_acquire(std::size_t size, std::size_t max_capacity) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return nullptr;
    if (const auto fit = blocks_.lower_bound(size); fit != blocks_.end()) {
      if (fit->first > max_capacity) return nullptr;
      const auto node = blocks_.extract(fit);
      pooled_bytes_ -= node.key();
      return {node.mapped(), {node.key()}};
    }
    for (const auto& entry : blocks_) ::operator delete(entry.second, scratch_alignment);
    blocks_.clear();
    pooled_bytes_ = 0;
    return nullptr;
  }

  bool try_release(std::byte* block, std::size_t capacity) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || pooled_bytes_ + capacity > max_pool_bytes) return false;
    blocks_.emplace(capacity, block);
    pooled_bytes_ += capacity;
    return true;
  }

 private:
  std::mutex mutex_;
  std::multimap<std::size_t, std::byte*> blocks_;  // By capacity.
  std::size_t pooled_bytes_ = 0;
};

}  // namespace

void ScratchDeleter::operator()(std::byte* block) const {
  if (capacity < min_pooled_bytes || !ScratchPool::get_instance().try_release(block, capacity))
    ::operator delete(block, scratch_alignment);
}

Scratch allocate_scratch(std::size_t size, std::size_t max_capacity) {
  if (size >= min_pooled_bytes && size <= max_pool_bytes) {
    if (Scratch block = ScratchPool::get_instance().try_acquire(size, max_capacity)) return block;
  }
  Scratch block(static_cast<std::byte*>(::operator new(size, scratch_alignment)), {size});
  if (size >= min_huge_page_bytes) prefer_huge_pages({block.get(), size});
  return block;
}

}  // namespace unisono::python
