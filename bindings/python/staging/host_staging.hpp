// Contiguous copies of strided or fused arrays, filled and written back in the group's operation
// order. It uses no Python object, so it runs without the GIL.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "staging/access.hpp"
#include "staging/scratch.hpp"
#include "staging/segmented_view.hpp"
#include "staging/strided_copy.hpp"
#include "unisono/options.hpp"
#include "unisono/types.hpp"

namespace unisono::python {

/// Converts `count` packed elements to the representation that the operation uses, and back.
struct Conversion {
  using Function =
      std::function<void(const std::byte* source, std::byte* destination, std::size_t count)>;

  std::size_t converted_element_bytes = 0;
  Function decode = nullptr;
  Function encode = nullptr;
};

class HostStaging : public Staging {
 public:
  /// Returns the contiguous copy of `view`. Copies are written back in the order of these calls.
  Buffer add_view(StridedView view, DataType type, Access access, Conversion conversion = {});
  /// Returns one buffer for `parts`, which each consist of `block_count` equal blocks: block 0 of
  /// every part, then block 1 of every part, and so on.
  Buffer add_fusion_buffer(std::vector<Buffer> parts, int block_count, Access access);

  [[nodiscard]] bool has_copies() const { return !views_.empty() || !fusion_buffers_.empty(); }

  void before() override;
  void after() override;
  bool try_use_segments(std::span<const std::byte> buffer) override;
  std::byte* begin_segment(std::size_t offset, std::size_t size) override;
  void end_segment(std::size_t offset, std::size_t size) override;

 private:
  struct StagedView {
    StridedView view;
    Access access;
    Conversion conversion;
    Scratch packed;
    Scratch converted;  // Null without a conversion.
  };

  struct FusionBuffer {
    template <class Copy>
    void for_each_block(Copy copy) const;

    std::vector<Buffer> parts;
    std::size_t block_count;
    Access access;
    Scratch memory;
  };

  std::vector<StagedView> views_;
  std::vector<FusionBuffer> fusion_buffers_;
  std::optional<SegmentedView> segmented_view_;
};

}  // namespace unisono::python
