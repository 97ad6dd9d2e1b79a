// The type of an array's elements, from a buffer's format string, a NumPy dtype or DLPack.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>
#include <string_view>

#include "interpreter.hpp"
#include "unisono/types.hpp"

namespace unisono::python::arrays {

struct ElementType {
  bool operator==(const ElementType&) const = default;

  /// A complex number counts as two floats. An element that can only be copied counts as bytes.
  DataType type = DataType::uint8;
  bool is_complex = false;
  /// See CallOptions::format. It is 0 for numbers.
  std::uint32_t format = 0;
  std::size_t element_bytes = 1;
};

/// Requires the GIL, also for destruction. Not movable, because a Py_buffer may point into itself.
struct BufferView : Py_buffer {
  BufferView() : Py_buffer{} {}
  BufferView(const BufferView&) = delete;
  BufferView& operator=(const BufferView&) = delete;
  ~BufferView() { PyBuffer_Release(this); }

  /// Returns false, with no Python error set, if `object` exports no buffer for `flags`.
  bool try_acquire(nb::handle object, int flags);
  [[nodiscard]] std::string_view get_format() const { return format == nullptr ? "B" : format; }
  /// Unset unless the elements are little-endian numbers of a native type.
  [[nodiscard]] std::optional<ElementType> find_number_type() const;
};

std::optional<ElementType> find_number_type(nb::dlpack::dtype_code code, std::size_t element_bytes);
/// Elements that match those with an equal `checksum`. If `located_type` names a DataType with a
/// location, they have that type. Otherwise they can only be copied.
ElementType make_plain_type(std::size_t element_bytes, std::uint32_t checksum,
                            std::string_view located_type = {});

}  // namespace unisono::python::arrays
