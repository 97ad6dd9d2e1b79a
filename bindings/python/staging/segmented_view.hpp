// Provides the segments of a strided view in order, from a contiguous copy of only a few of them.
#pragma once

#include <algorithm>

#include "staging/access.hpp"
#include "staging/scratch.hpp"
#include "staging/strided_copy.hpp"

namespace unisono::python {

class SegmentedView {
 public:
  SegmentedView(StridedView view, Access access) : view_(std::move(view)), access_(access) {}

  /// All segments but the last have the same size.
  std::byte* begin_segment(std::size_t offset, std::size_t size) {
    if (offset == window_end_) {
      const std::size_t span_bytes = std::min(view_.get_tile_span_bytes(), max_pool_bytes);
      const std::size_t segment_count = std::max<std::size_t>(span_bytes / size, 1);
      window_begin_ = offset;
      window_end_ = std::min(offset + segment_count * size, view_.get_byte_count());
      if (!window_) window_ = allocate_scratch(window_end_);  // The first is the largest.
      if (is_read(access_)) for_each_part(pack_view);
    }
    return window_.get() + (offset - window_begin_);
  }

  void end_segment(std::size_t end_offset) {
    if (end_offset != window_end_ || !is_written(access_)) return;
    for_each_part([](const StridedView& part, std::byte* packed) { unpack_view(packed, part); });
  }

 private:
  template <class Copy>
  void for_each_part(Copy copy) const {
    std::byte* packed = window_.get();
    for (const StridedView& part : view_.split_range(window_begin_, window_end_ - window_begin_)) {
      copy(part, packed);
      packed += part.get_byte_count();
    }
  }

  StridedView view_;
  Access access_;
  Scratch window_;
  std::size_t window_begin_ = 0;  // Offsets in the packed form.
  std::size_t window_end_ = 0;
};

}  // namespace unisono::python
