// Block-wise 8-bit quantization.
//
// A block is the largest finite magnitude of its values, as a little-endian float32, and then a
// signed byte for each value: -126 to 126 in 126ths of that magnitude, ±127 for infinity, and -128
// for NaN. Every step is one correctly rounded operation, so all processors give the same bits.
#pragma once

#include "base/bytes.hpp"
#include "unisono/types.hpp"

namespace unisono::kernels {

inline constexpr std::size_t values_per_block = 128;
inline constexpr std::size_t packed_block_bytes = sizeof(float) + values_per_block;

/// The last block is padded.
constexpr std::size_t get_packed_bytes(std::size_t values) {
  return divide_up(values, values_per_block) * packed_block_bytes;
}

constexpr bool can_quantize(DataType type) {
  return is_floating(type) && type != DataType::float64;
}

struct QuantizeArgs {
  DataType type;
  ConstBytes values;
  std::byte* output;
  /// If not null, it is added to `values`, and receives the rounding error of the sum.
  float* residual = nullptr;
  /// Packed values that are added next, from left to right.
  std::span<const std::byte* const> addends = {};
  /// The sum is divided by this before it is packed.
  float divisor = 1;
};

/// Only the residual needs to be aligned.
void quantize(const QuantizeArgs& args);
void dequantize(DataType type, const std::byte* packed, Bytes values);

}  // namespace unisono::kernels
