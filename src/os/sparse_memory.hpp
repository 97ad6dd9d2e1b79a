// A large range of shared memory, of which only a prefix is committed.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/bytes.hpp"

namespace unisono::os {

/// Uses no address space until map(), which also works after unlink().
class SparseMemory {
 public:
  /// The unit of make_private(). No system's pages are larger.
  static constexpr std::size_t page = 64 * KiB;
  /// Not a power of two, since views are adjacent. AMD's L1 cache holds only one of the lines whose
  /// addresses have the same low 28 bits, which makes a reduction between two views 8 times slower.
  static constexpr std::size_t capacity =
      (sizeof(void*) < 8 ? 256 * MiB : std::size_t{16} * KiB * MiB) + 2 * MiB;

  enum class Mode : std::uint8_t { create, attach };
  /// Opens the range that belongs to the SharedMemory named `name`. Returns null on failure.
  static std::unique_ptr<SparseMemory> open_companion(const std::string& name, Mode mode);

  SparseMemory(const SparseMemory&) = delete;
  SparseMemory& operator=(const SparseMemory&) = delete;
  ~SparseMemory();

  void unlink();
  /// Returns null on failure.
  std::byte* map();
  /// After map(), makes the first `size` bytes accessible. Returns false if out of memory.
  bool commit(std::size_t size);
  /// Replaces `pages` with private copies, so that other processes can no longer write to them.
  void make_private(Bytes pages);
  /// Windows cannot replace a part of a view.
  static const bool can_make_private;

 private:
  SparseMemory() = default;

  std::intptr_t handle_ = -1;
  std::string name_;  // Until it is unlinked.
  bool is_owner_ = false;
  std::byte* data_ = nullptr;
  std::size_t committed_bytes_ = 0;
};

}  // namespace unisono::os
