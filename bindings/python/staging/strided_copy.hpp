// Copies between a strided view and contiguous memory in row-major order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace unisono::python {

struct StridedView {
  [[nodiscard]] std::size_t get_element_count() const;
  [[nodiscard]] std::size_t get_byte_count() const { return get_element_count() * element_bytes; }
  /// How far apart in the packed form the elements of one tile are, along the view's dense axis.
  /// Copying a shorter range uses only part of the cache lines and pages that it touches.
  [[nodiscard]] std::size_t get_tile_span_bytes() const;
  /// Views that, in order, cover `size` bytes from `offset` of this view's packed form.
  [[nodiscard]] std::vector<StridedView> split_range(std::size_t offset, std::size_t size) const;
  /// Whether a dimension has stride 0, as after broadcasting.
  [[nodiscard]] bool repeats_elements() const;

  std::byte* data = nullptr;
  std::size_t element_bytes = 1;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;  // In bytes.
};

void pack_view(const StridedView& view, std::byte* packed);
void unpack_view(const std::byte* packed, const StridedView& view);

}  // namespace unisono::python
