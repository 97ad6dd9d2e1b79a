// Element types, reductions and buffer views.
#pragma once

#include <cstddef>
#include <cstdint>
#include <ranges>
#include <span>
#include <string_view>
#include <type_traits>

#include "unisono/export.hpp"

namespace unisono {

// The values of both enumerations are part of the wire protocol: append, never reorder.
enum class DataType : std::uint8_t {
  boolean,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  // A value and its location. See Located.
  int32_int32,
  int64_int64,
  float32_int32,
  float64_int64,
};
inline constexpr int data_type_count = 17;
/// The types before this index are single numbers.
inline constexpr int number_type_count = 13;

/// An element for a minimum or maximum with location. ReduceOp::min and max compare the values, and
/// select the lowest location among equal ones. `T` is float, double, or a signed integer of 32 or
/// 64 bits.
template <class T>
struct Located {
  static_assert(std::is_signed_v<T> && (sizeof(T) == 4 || sizeof(T) == 8));

  bool operator==(const Located&) const = default;

  T value;
  std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t> location;
};

enum class ReduceOp : std::uint8_t {
  sum,
  average,
  product,
  min,
  max,
  bit_and,
  bit_or,
  bit_xor,
  premultiplied_sum,
};
inline constexpr int reduce_op_count = 9;

/// A ReduceOp and, for the pre-multiplied sum, the factor of this rank's input.
struct Reduction {
  // NOLINTNEXTLINE(*-explicit-constructor): a bare ReduceOp is the usual argument.
  constexpr Reduction(ReduceOp reduce_op = ReduceOp::sum, double input_factor = 1)
      : op(reduce_op), factor(input_factor) {}

  ReduceOp op;
  double factor;
  /// See quantized().
  bool quantized = false;
  std::span<float> residual = {};
};

/// Makes all_reduce send 8 bits per element, for slow links. Supports the sum and the average of
/// float32, bfloat16 and float16. The optional `residual` has one entry per element, initially
/// zero: each call adds it to the input, and stores this rank's quantization error in it.
constexpr Reduction quantized(ReduceOp op = ReduceOp::sum, std::span<float> residual = {}) {
  Reduction reduction(op);
  reduction.quantized = true;
  reduction.residual = residual;
  return reduction;
}

constexpr std::size_t size_of(DataType type) {
  switch (type) {
    case DataType::boolean:
    case DataType::int8:
    case DataType::uint8:
      return 1;
    case DataType::int16:
    case DataType::uint16:
    case DataType::float16:
    case DataType::bfloat16:
      return 2;
    case DataType::int32:
    case DataType::uint32:
    case DataType::float32:
      return 4;
    case DataType::int64_int64:
    case DataType::float64_int64:
      return 16;
    default:
      return 8;
  }
}

constexpr bool has_location(DataType type) { return type >= DataType::int32_int32; }
constexpr bool is_floating(DataType type) {
  return type >= DataType::float16 && !has_location(type);
}

/// Whether `op` is defined for `type`.
constexpr bool supports(DataType type, ReduceOp op) {
  if (has_location(type)) return op == ReduceOp::min || op == ReduceOp::max;
  switch (op) {
    case ReduceOp::average:
      return type != DataType::boolean;
    case ReduceOp::bit_and:
    case ReduceOp::bit_or:
    case ReduceOp::bit_xor:
      return !is_floating(type);
    case ReduceOp::premultiplied_sum:
      return is_floating(type);
    default:
      return true;
  }
}

UNISONO_EXPORT std::string_view name_of(DataType type);
UNISONO_EXPORT std::string_view name_of(ReduceOp op);

template <class T>
inline constexpr bool is_located = false;
template <class T>
inline constexpr bool is_located<Located<T>> = true;

template <class T>
concept Element = is_located<std::remove_const_t<T>> ||
                  ((std::is_arithmetic_v<T> || std::is_same_v<std::remove_const_t<T>, std::byte>) &&
                   sizeof(T) <= 8);

template <Element T>
constexpr DataType data_type_of() {
  if constexpr (is_located<std::remove_const_t<T>>) {
    if (std::is_floating_point_v<decltype(T::value)>)
      return sizeof(T) == 8 ? DataType::float32_int32 : DataType::float64_int64;
    return sizeof(T) == 8 ? DataType::int32_int32 : DataType::int64_int64;
  } else if constexpr (std::is_same_v<std::remove_const_t<T>, bool>) {
    return DataType::boolean;
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? DataType::float32 : DataType::float64;
  } else if constexpr (sizeof(T) == 1) {
    // Plain char is signed on some systems and not on others, and ranks must agree.
    return std::is_same_v<std::remove_const_t<T>, signed char> ? DataType::int8 : DataType::uint8;
  } else if constexpr (sizeof(T) == 2) {
    return std::is_signed_v<T> ? DataType::int16 : DataType::uint16;
  } else if constexpr (sizeof(T) == 4) {
    return std::is_signed_v<T> ? DataType::int32 : DataType::uint32;
  } else {
    return std::is_signed_v<T> ? DataType::int64 : DataType::uint64;
  }
}

/// A view of `count` elements. Vectors, arrays and spans of numbers convert to it.
template <class Void>
struct BasicBuffer {
  constexpr BasicBuffer() = default;
  constexpr BasicBuffer(Void* address, std::size_t element_count, DataType element_type)
      : data(address), count(element_count), type(element_type) {}

  template <Element T>
    requires std::is_convertible_v<T*, Void*>
  constexpr BasicBuffer(T* address, std::size_t element_count)
      : BasicBuffer(address, element_count, data_type_of<T>()) {}

  // A temporary vector is rejected: it would be destroyed before an asynchronous call completes.
  template <std::ranges::contiguous_range Range>
    requires std::ranges::borrowed_range<Range> && Element<std::ranges::range_value_t<Range>> &&
             std::is_convertible_v<decltype(std::ranges::data(std::declval<Range&>())), Void*>
  constexpr BasicBuffer(Range&& range)  // NOLINT(*-explicit-constructor,*-forward*)
      : BasicBuffer(std::ranges::data(range), std::ranges::size(range)) {}

  template <class Other>
    requires std::is_convertible_v<Other*, Void*>
  constexpr BasicBuffer(const BasicBuffer<Other>& other)  // NOLINT(*-explicit-constructor)
      : BasicBuffer(other.data, other.count, other.type) {}

  [[nodiscard]] constexpr std::size_t bytes() const { return count * size_of(type); }

  Void* data = nullptr;
  std::size_t count = 0;
  DataType type = DataType::uint8;
};

using Buffer = BasicBuffer<void>;
using ConstBuffer = BasicBuffer<const void>;

/// Matches every sender in a receive or a probe.
inline constexpr int any_source = -1;
/// Matches every tag in a receive or a probe. Any other int is a valid tag.
inline constexpr int any_tag = INT32_MIN;
/// As the destination or source of Group::send_receive(), omits that half.
inline constexpr int no_rank = -2;

/// See Work::source(), tag() and message_bytes().
struct MessageStatus {
  int source = -1;
  int tag = 0;
  std::size_t bytes = 0;
};

}  // namespace unisono
