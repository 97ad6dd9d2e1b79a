#include "arrays/element_type.hpp"

#include <array>

namespace unisono::python::arrays {
namespace {

using TypeCode = nb::dlpack::dtype_code;

// In the order of DataType.
constexpr std::array<TypeCode, number_type_count> dlpack_codes{
    TypeCode::Bool,   TypeCode::Int,   TypeCode::UInt, TypeCode::Int,  TypeCode::UInt,
    TypeCode::Int,    TypeCode::UInt,  TypeCode::Int,  TypeCode::UInt, TypeCode::Float,
    TypeCode::Bfloat, TypeCode::Float, TypeCode::Float};

// Parses a format string of Python's struct module. Only the native byte order is supported.
std::optional<TypeCode> parse_format(std::string_view format) {
  if (format.starts_with('@') || format.starts_with('=') || format.starts_with('<'))
    format.remove_prefix(1);
  if (format == "Zf" || format == "Zd") return TypeCode::Complex;
  if (format.size() != 1) return std::nullopt;
  const auto is_one_of = [&](std::string_view letters) {
    return letters.find(format[0]) != std::string_view::npos;
  };
  if (is_one_of("fde")) return TypeCode::Float;
  if (is_one_of("ilqbhn")) return TypeCode::Int;
  if (is_one_of("BILQHNc")) return TypeCode::UInt;
  return is_one_of("?") ? std::optional(TypeCode::Bool) : std::nullopt;
}

}  // namespace

bool BufferView::try_acquire(nb::handle object, int flags) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) return false;
  if (PyObject_GetBuffer(object.ptr(), this, flags) == 0) return true;
  PyErr_Clear();
  return false;
}

std::optional<ElementType> BufferView::find_number_type() const {
  const auto code = parse_format(get_format());
  return code ? arrays::find_number_type(*code, static_cast<std::size_t>(itemsize)) : std::nullopt;
}

std::optional<ElementType> find_number_type(TypeCode code, std::size_t element_bytes) {
  const bool is_complex = code == TypeCode::Complex;
  for (std::size_t i = 0; i < dlpack_codes.size(); ++i) {
    const auto type = static_cast<DataType>(i);
    if (dlpack_codes[i] == (is_complex ? TypeCode::Float : code) &&
        size_of(type) * (is_complex ? 2 : 1) == element_bytes)
      return ElementType{type, is_complex, 0, element_bytes};
  }
  return std::nullopt;
}

ElementType make_plain_type(std::size_t element_bytes, std::uint32_t checksum,
                            std::string_view located_type) {
  constexpr std::uint32_t reserved_count = split_format + 1;
  ElementType result{
      .format = reserved_count + checksum % ((1U << format_bit_count) - reserved_count),
      .element_bytes = element_bytes};
  for (int i = number_type_count; i < data_type_count; ++i) {
    if (located_type == name_of(static_cast<DataType>(i))) result.type = static_cast<DataType>(i);
  }
  return result;
}

}  // namespace unisono::python::arrays
