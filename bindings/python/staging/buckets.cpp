#include "staging/buckets.hpp"

namespace unisono::python {
namespace {

// What can be copied in and out in the time that a separate call would take.
constexpr std::size_t max_shm_item_bytes = std::size_t{16} << 10;
constexpr std::size_t max_tcp_item_bytes = std::size_t{256} << 10;
// A bucket should stay in the cache, and its memory is allocated while the call is pending.
constexpr std::size_t max_size_items_per_bucket = 16;

}  // namespace

std::vector<Bucket> assign_buckets(std::span<const BucketItem> items, std::string_view transport) {
  const std::size_t max_item_bytes =
      transport.ends_with("tcp") ? max_tcp_item_bytes : max_shm_item_bytes;
  std::vector<Bucket> buckets;
  for (std::size_t i = 0; i < items.size(); ++i) {
    const std::size_t bytes = items[i].bytes;
    const bool is_fused =
        i != 0 && bytes <= max_item_bytes && items[i - 1].bytes <= max_item_bytes &&
        items[i].type == items[i - 1].type &&
        buckets.back().bytes + bytes <= max_size_items_per_bucket * max_item_bytes;
    if (!is_fused) buckets.push_back({.first = i});
    Bucket& bucket = buckets.back();
    ++bucket.count;
    bucket.bytes += bytes;
    bucket.checksum = (bucket.checksum + bytes + 1) * 0x9e3779b97f4a7c15;
  }
  return buckets;
}

}  // namespace unisono::python
