#include "kernels/quantize.hpp"

#include <array>
#include <bit>
#include <cstring>

#include "os/cpu.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quantize.cpp"
#include <hwy/foreach_target.h>  // Must come before highway.h.
#include <hwy/highway.h>

#include "kernels/formats-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace unisono::kernels::HWY_NAMESPACE {
namespace {

static_assert(std::endian::native == std::endian::little);

using Floats = hn::ScalableTag<float>;
using Ints = hn::RebindToSigned<Floats>;
using Codes = hn::Rebind<std::int8_t, Floats>;
using Vector = hn::Vec<Floats>;
template <class T>
using Block = std::array<T, values_per_block>;

constexpr std::size_t lane_count = hn::MaxLanes(Floats());
constexpr float max_code = 126;
constexpr float nan_code = -128;

HWY_INLINE Vector zero_unless_finite(Vector v) {
  return hn::IfThenElseZero(hn::Lt(hn::Abs(v), hn::Inf(Floats())), v);
}

// Dividing first, here and in unpack(), means that nothing overflows.
HWY_INLINE void pack(Vector v, float scale, std::byte* codes) {
  const Floats d;
  const auto steps = hn::Mul(hn::Div(v, hn::Set(d, scale > 0 ? scale : 1)), hn::Set(d, max_code));
  const auto clamped = hn::Min(hn::Max(steps, hn::Set(d, -max_code - 1)), hn::Set(d, max_code + 1));
  // The ULP of this constant is 1, so adding it rounds to an integer.
  const auto shift = hn::Set(d, 0x1.8p23F);
  const auto shifted = hn::Add(hn::IfThenElse(hn::Eq(v, v), clamped, hn::Set(d, nan_code)), shift);
  const auto rounded = hn::Sub(hn::BitCast(Ints(), shifted), hn::BitCast(Ints(), shift));
  hn::StoreU(hn::DemoteTo(Codes(), rounded), Codes(), reinterpret_cast<std::int8_t*>(codes));
}

HWY_INLINE Vector unpack(const std::byte* block, std::size_t index) {
  const Floats d;
  float scale = 0;
  std::memcpy(&scale, block, sizeof scale);
  const auto* codes = reinterpret_cast<const std::int8_t*>(block + sizeof scale + index);
  const auto code = hn::ConvertTo(d, hn::PromoteTo(Ints(), hn::LoadU(Codes(), codes)));
  const auto value = hn::Mul(hn::Div(code, hn::Set(d, max_code)), hn::Set(d, scale));
  const auto special = hn::IfThenElse(hn::Eq(code, hn::Set(d, nan_code)), hn::NaN(d),
                                      hn::CopySign(hn::Inf(d), code));
  return hn::IfThenElse(hn::Gt(hn::Abs(code), hn::Set(d, max_code)), special, value);
}

// Copies a block to the stack, which aligns it and pads a partial block with zeros.
template <class T>
HWY_INLINE void read_block(Block<T>& block, const void* from, std::size_t count) {
  if (count == values_per_block) {
    std::memcpy(block.data(), from, sizeof block);
  } else {
    block.fill(0);
    std::memcpy(block.data(), from, count * sizeof(T));
  }
}

template <class Format>
void quantize_as(const QuantizeArgs& args) {
  using Stored = typename Format::Stored;
  const Floats d;
  const auto divisor = hn::Set(d, args.divisor);
  const std::size_t value_count = args.values.size() / sizeof(Stored);
  Block<Stored> values;
  Block<float> sums;
  for (std::size_t first = 0; first < value_count; first += values_per_block) {
    const std::size_t count = std::min(values_per_block, value_count - first);
    const std::size_t block_offset = first / values_per_block * packed_block_bytes;
    read_block(values, &args.values[first * sizeof(Stored)], count);
    if (args.residual != nullptr) read_block(sums, args.residual + first, count);

    auto max_magnitude = hn::Zero(d);
    for (std::size_t i = 0; i < values_per_block; i += lane_count) {
      auto sum = Format::load(d, &values[i]);
      if (args.residual != nullptr) sum = hn::Add(sum, hn::LoadU(d, &sums[i]));
      for (const std::byte* addend : args.addends)
        sum = hn::Add(sum, unpack(addend + block_offset, i));
      if (args.divisor != 1) sum = hn::Div(sum, divisor);
      hn::StoreU(sum, d, &sums[i]);
      max_magnitude = hn::Max(max_magnitude, hn::Abs(zero_unless_finite(sum)));
    }

    std::byte* block = args.output + block_offset;
    const float scale = hn::GetLane(hn::MaxOfLanes(d, max_magnitude));
    std::memcpy(block, &scale, sizeof scale);
    for (std::size_t i = 0; i < values_per_block; i += lane_count) {
      pack(hn::LoadU(d, &sums[i]), scale, block + sizeof scale + i);
    }

    if (args.residual == nullptr) continue;
    for (std::size_t i = 0; i < values_per_block; i += lane_count) {
      const auto error = hn::Mul(hn::Sub(hn::LoadU(d, &sums[i]), unpack(block, i)), divisor);
      hn::StoreU(zero_unless_finite(error), d, &sums[i]);  // Keeps NaN out of later calls.
    }
    std::memcpy(args.residual + first, sums.data(), count * sizeof(float));
  }
}

template <class Format>
void dequantize_as(const std::byte* packed, Bytes output) {
  using Stored = typename Format::Stored;
  const Floats d;
  Block<Stored> values;
  for (std::size_t first = 0; first < output.size(); first += sizeof values) {
    for (std::size_t i = 0; i < values_per_block; i += lane_count) {
      hn::StoreU(Format::narrow(d, unpack(packed, i)), hn::Rebind<Stored, Floats>(), &values[i]);
    }
    std::memcpy(&output[first], values.data(), std::min(sizeof values, output.size() - first));
    packed += packed_block_bytes;
  }
}

void quantize_kernel(const QuantizeArgs& args) {
  if (args.type == DataType::float16) return quantize_as<Float16>(args);
  if (args.type == DataType::bfloat16) return quantize_as<BFloat16>(args);
  quantize_as<Plain<float>>(args);
}

void dequantize_kernel(DataType type, const std::byte* packed, Bytes values) {
  if (type == DataType::float16) return dequantize_as<Float16>(packed, values);
  if (type == DataType::bfloat16) return dequantize_as<BFloat16>(packed, values);
  dequantize_as<Plain<float>>(packed, values);
}

}  // namespace
}  // namespace unisono::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace unisono::kernels {

HWY_EXPORT(quantize_kernel);
HWY_EXPORT(dequantize_kernel);

void quantize(const QuantizeArgs& args) {
  const os::DefaultFloatModeGuard default_fp_mode;
  HWY_DYNAMIC_DISPATCH(quantize_kernel)(args);
}

void dequantize(DataType type, const std::byte* packed, Bytes values) {
  const os::DefaultFloatModeGuard default_fp_mode;
  HWY_DYNAMIC_DISPATCH(dequantize_kernel)(type, packed, values);
}

}  // namespace unisono::kernels
#endif
