// The memory of a Python object, borrowed through the buffer protocol or DLPack.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>
#include <string_view>

#include "arrays/element_type.hpp"
#include "staging/strided_copy.hpp"
#include "unisono/types.hpp"

namespace unisono::python::arrays {

/// Identifies an argument of an operation in error messages.
struct ArgumentInfo {
  std::string_view operation;
  std::string_view name;
  bool is_written;
  int index = -1;  // The index in a list argument, or -1.

  [[noreturn]] void throw_invalid_argument(std::string_view reason) const;
};

/// Requires the GIL, also for destruction. Not movable, because a Py_buffer may point into itself.
class Array {
 public:
  Array(nb::handle object, const ArgumentInfo& argument);
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array() = default;

  [[nodiscard]] Buffer get_buffer() const {
    return {data_, bytes_ / size_of(element_type_.type), element_type_.type};
  }
  /// Set unless the array is contiguous in C order.
  [[nodiscard]] const std::optional<StridedView>& get_strided_view() const { return strided_view_; }
  [[nodiscard]] const ElementType& get_element_type() const { return element_type_; }
  /// "the dtype >f8", for an array whose elements are not numbers of a native type.
  [[nodiscard]] std::string describe_elements() const;

 private:
  void init_from_buffer_view(const ArgumentInfo& argument);
  void set_plain_type(const ArgumentInfo& argument);
  bool try_import_dlpack(nb::handle object, const ArgumentInfo& argument);
  void init_from_dlpack(const ArgumentInfo& argument);

  BufferView view_;
  nb::ndarray<nb::ro> tensor_;
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
  ElementType element_type_;
  std::optional<StridedView> strided_view_;
};

}  // namespace unisono::python::arrays
