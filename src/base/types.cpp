#include "unisono/types.hpp"

#include <array>

namespace unisono {
namespace {

template <class Enum, std::size_t N>
std::string_view get_name(const std::array<std::string_view, N>& names, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < N ? names[index] : "unknown";
}

}  // namespace

std::string_view name_of(DataType type) {
  static constexpr std::array<std::string_view, data_type_count> names{
      "bool",    "int8",        "uint8",       "int16",         "uint16",       "int32",
      "uint32",  "int64",       "uint64",      "float16",       "bfloat16",     "float32",
      "float64", "int32_int32", "int64_int64", "float32_int32", "float64_int64"};
  return get_name(names, type);
}

std::string_view name_of(ReduceOp op) {
  static constexpr std::array<std::string_view, reduce_op_count> names{
      "sum",    "average", "product",          "min", "max", "bit_and",
      "bit_or", "bit_xor", "premultiplied_sum"};
  return get_name(names, op);
}

}  // namespace unisono
