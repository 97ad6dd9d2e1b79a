// Describes a torch.Tensor through DLPack and its Python attributes, which are stable across
// releases. Everything here requires the GIL.
#pragma once

#include <optional>
#include <string>

#include "interpreter.hpp"
#include "staging/strided_copy.hpp"
#include "unisono/types.hpp"

namespace unisono::python::tensors {

/// There is one for each torch.dtype, so they compare by address.
struct TensorType {
  nb::handle dtype;
  std::string name;  // For example "torch.float32".
  std::size_t element_bytes = 0;
  /// For a complex type, that of its components. Unset if the core can only copy the type.
  std::optional<DataType> core_type = std::nullopt;
  bool is_complex = false;
};

struct Tensor {
  explicit Tensor(nb::handle tensor);

  [[nodiscard]] StridedView get_view() const;

  nb::object object;
  nb::handle argument;  // What the caller passed, which may wrap `object`.
  const TensorType* type = nullptr;
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  bool is_cpu = false;
  bool is_contiguous = false;
  // Lazy views: the values differ in sign from the memory.
  bool is_negated = false;
  bool is_conjugated = false;

 private:
  /// Several times faster than the attributes. It serves contiguous real tensors on the CPU.
  bool try_read_dlpack_description();
  void read_attributes();
};

}  // namespace unisono::python::tensors
