// Copying payloads, in the cases where memcpy alone is slow.
#pragma once

#include <cstdint>

#include "base/bytes.hpp"

namespace unisono::kernels {

/// Makes a kernel overwrite `input` with bytes from `source` as it reads it. Each cache line is
/// then written while it is cached, and the loads of the old and new bytes overlap.
struct Refill {
  std::byte* input = nullptr;
  const std::byte* source = nullptr;
};

enum class StoreHint : std::uint8_t {
  cached,
  /// Non-temporal stores, which neither fetch nor cache the lines that they overwrite.
  streaming
};

/// Whether an output of this size would evict everything else from the last-level cache.
bool exceeds_cache(std::size_t output_bytes);

/// The buffers may not overlap.
void copy_by_vectors(std::byte* to, const std::byte* from, std::size_t size, StoreHint store_hint,
                     Refill refill = {});

/// From 2 KiB, x86 memcpy uses `rep movsb`, which on Zen 3 is up to 18 times slower if `to` has a
/// slightly higher page offset than `from`, as in a copy from a slot to a large malloc block.
inline void copy(std::byte* to, const std::byte* from, std::size_t size,
                 StoreHint store_hint = StoreHint::cached) {
  const auto distance =
      reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from);
  const bool has_4k_aliasing = distance % (4 * KiB) != 0 && distance % (4 * KiB) < 64;
  if (size >= 2 * KiB && to != from && (has_4k_aliasing || store_hint == StoreHint::streaming)) {
    copy_by_vectors(to, from, size, store_hint);
  } else {
    copy_bytes(to, from, size);
  }
}

}  // namespace unisono::kernels
