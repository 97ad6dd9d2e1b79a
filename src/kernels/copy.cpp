#include "kernels/copy.hpp"

#include "os/system.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "copy.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>  // Must come before highway.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace unisono::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Arm cores detect sequential full-line stores and stream them in hardware.
constexpr bool can_stream = HWY_ARCH_X86 && HWY_TARGET < HWY_EMU128;

// Each iteration issues all loads before its stores. Otherwise each load would stall on the
// previous store whenever their page offsets match (4K aliasing).
template <bool Streams, bool Refills>
void copy_lines(std::byte* to, const std::byte* from, std::size_t size, Refill refill) {
  const hn::ScalableTag<std::uint8_t> d;
  constexpr std::size_t width = hn::MaxLanes(d);
  const auto load = [&](const std::byte* source) HWY_ATTR {
    return hn::LoadU(d, reinterpret_cast<const std::uint8_t*>(source));
  };
  const auto store = [&](auto vector, std::size_t offset) HWY_ATTR {
    if constexpr (Streams) {
      const hn::Repartition<std::uint32_t, decltype(d)> word_tag;
      hn::Stream(hn::BitCast(word_tag, vector), word_tag,
                 reinterpret_cast<std::uint32_t*>(to + offset));
    } else {
      hn::Store(vector, d, reinterpret_cast<std::uint8_t*>(to + offset));
    }
  };
  const auto copy_edge = [&](std::size_t offset, std::size_t bytes) {
    copy_bytes(to + offset, from + offset, bytes);
    if (Refills) copy_bytes(refill.input + offset, refill.source + offset, bytes);
  };
  std::size_t offset = std::min(size, (64 - reinterpret_cast<std::uintptr_t>(to) % 64) % 64);
  copy_edge(0, offset);
  for (; offset + 4 * width <= size; offset += 4 * width) {
    const auto first = load(from + offset);
    const auto second = load(from + offset + width);
    const auto third = load(from + offset + 2 * width);
    const auto fourth = load(from + offset + 3 * width);
    for (std::size_t i = offset; Refills && i < offset + 4 * width; i += width) {
      hn::StoreU(load(refill.source + i), d, reinterpret_cast<std::uint8_t*>(refill.input + i));
    }
    store(first, offset);
    store(second, offset + width);
    store(third, offset + 2 * width);
    store(fourth, offset + 3 * width);
  }
  copy_edge(offset, size - offset);
  if (Streams) hwy::FlushStream();
}

void copy_kernel(std::byte* to, const std::byte* from, std::size_t size, StoreHint store_hint,
                 Refill refill) {
  const bool refills = refill.input != nullptr;
  if (store_hint == StoreHint::streaming) {
    (refills ? copy_lines<can_stream, true> : copy_lines<can_stream, false>)(to, from, size,
                                                                             refill);
  } else {
    (refills ? copy_lines<false, true> : copy_lines<false, false>)(to, from, size, refill);
  }
}

}  // namespace
}  // namespace unisono::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace unisono::kernels {

HWY_EXPORT(copy_kernel);

// The input and the peer's buffers also occupy the cache, hence a quarter.
bool exceeds_cache(std::size_t output_bytes) {
  static const std::size_t threshold_bytes = os::get_last_level_cache_bytes() / 4;
  return output_bytes > threshold_bytes;
}

void copy_by_vectors(std::byte* to, const std::byte* from, std::size_t size, StoreHint store_hint,
                     Refill refill) {
  HWY_DYNAMIC_DISPATCH(copy_kernel)(to, from, size, store_hint, refill);
}

}  // namespace unisono::kernels
#endif
