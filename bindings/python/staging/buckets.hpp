// Selects the arrays of a coalesced call that are fused into one transfer. That depends only on
// their sizes and types and on the group's transport, so it is the same on all ranks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace unisono::python {

struct BucketItem {
  std::size_t bytes;
  const void* type;  // Equal for arrays that have the same element type.
};

/// A range of consecutive items.
struct Bucket {
  /// The value of CallOptions::layout.
  [[nodiscard]] std::uint64_t get_layout() const { return count > 1 ? 2 * checksum + 1 : 0; }

  std::size_t first = 0;
  std::size_t count = 0;
  std::size_t bytes = 0;
  std::uint64_t checksum = 0;
};

std::vector<Bucket> assign_buckets(std::span<const BucketItem> items, std::string_view transport);

}  // namespace unisono::python
