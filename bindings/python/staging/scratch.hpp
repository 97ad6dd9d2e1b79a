// Temporary memory for one call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace unisono::python {

/// The most memory that freed blocks retain.
inline constexpr std::size_t max_pool_bytes = std::size_t{256} << 20;

struct ScratchDeleter {
  void operator()(std::byte* block) const;

  std::size_t capacity = 0;
};

using Scratch = std::unique_ptr<std::byte, ScratchDeleter>;

/// Uninitialized, and aligned to a cache line. Thread-safe. A reused block has at most
/// `max_capacity` bytes.
Scratch allocate_scratch(std::size_t size, std::size_t max_capacity = SIZE_MAX);

}  // namespace unisono::python
