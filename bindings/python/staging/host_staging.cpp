#include "staging/host_staging.hpp"

#include <algorithm>

namespace unisono::python {

Buffer HostStaging::add_view(StridedView view, DataType type, Access access,
                             Conversion conversion) {
  const std::size_t count = view.get_element_count();
  std::size_t bytes = view.get_byte_count();
  Scratch packed = allocate_scratch(bytes);
  Scratch converted;
  if (conversion.decode) {
    bytes = count * conversion.converted_element_bytes;
    converted = allocate_scratch(bytes);
  }
  const Buffer buffer(converted ? converted.get() : packed.get(), bytes / size_of(type), type);
  views_.push_back(
      {std::move(view), access, std::move(conversion), std::move(packed), std::move(converted)});
  return buffer;
}

Buffer HostStaging::add_fusion_buffer(std::vector<Buffer> parts, int block_count, Access access) {
  Buffer fused(nullptr, 0, parts.front().type);
  for (const Buffer& part : parts) fused.count += part.count;
  fusion_buffers_.push_back({std::move(parts), static_cast<std::size_t>(block_count), access,
                             allocate_scratch(fused.bytes())});
  fused.data = fusion_buffers_.back().memory.get();
  return fused;
}

template <class Copy>
void HostStaging::FusionBuffer::for_each_block(Copy copy) const {
  std::byte* fused = memory.get();
  for (std::size_t block = 0; block < block_count; ++block) {
    for (const Buffer& part : parts) {
      const std::size_t size = part.bytes() / block_count;
      copy(static_cast<std::byte*>(part.data) + block * size, fused, size);
      fused += size;
    }
  }
}

void HostStaging::before() {
  for (const auto& [view, access, conversion, packed, converted] : views_) {
    if (!is_read(access)) continue;
    pack_view(view, packed.get());
    if (converted) conversion.decode(packed.get(), converted.get(), view.get_element_count());
  }
  for (const FusionBuffer& buffer : fusion_buffers_) {
    if (!is_read(buffer.access)) continue;
    buffer.for_each_block([](const std::byte* part, std::byte* fused, std::size_t size) {
      std::copy_n(part, size, fused);
    });
  }
}

void HostStaging::after() {
  for (const FusionBuffer& buffer : fusion_buffers_) {
    if (!is_written(buffer.access)) continue;
    buffer.for_each_block([](std::byte* part, const std::byte* fused, std::size_t size) {
      std::copy_n(fused, size, part);
    });
  }
  for (const auto& [view, access, conversion, packed, converted] : views_) {
    if (!is_written(access)) continue;
    if (converted) conversion.encode(converted.get(), packed.get(), view.get_element_count());
    unpack_view(packed.get(), view);
  }
  // The caller may keep its handle for long.
  fusion_buffers_.clear();
  views_.clear();
  segmented_view_.reset();
}

// The copy of the whole view is freed before any of its pages has been touched.
bool HostStaging::try_use_segments(std::span<const std::byte> buffer) {
  if (views_.size() != 1 || views_[0].packed.get() != buffer.data()) return false;
  segmented_view_.emplace(std::move(views_[0].view), views_[0].access);
  views_.clear();
  return true;
}

std::byte* HostStaging::begin_segment(std::size_t offset, std::size_t size) {
  return segmented_view_ ? segmented_view_->begin_segment(offset, size) : nullptr;
}

void HostStaging::end_segment(std::size_t offset, std::size_t size) {
  if (segmented_view_) segmented_view_->end_segment(offset + size);
}

}  // namespace unisono::python
