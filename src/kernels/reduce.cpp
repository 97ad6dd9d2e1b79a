#include "kernels/reduce.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <type_traits>

#include "os/cpu.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reduce.cpp"
#include <hwy/foreach_target.h>  // Must come before highway.h.
#include <hwy/highway.h>

#include "kernels/formats-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace unisono::kernels::HWY_NAMESPACE {
namespace {

template <class D>
HWY_INLINE hn::Vec<D> multiply(D d, hn::Vec<D> a, hn::Vec<D> b) {
  if constexpr (sizeof(hn::TFromD<D>) != 1) {
    return hn::Mul(a, b);
  } else if constexpr (hn::MaxLanes(D()) == 1) {
    return hn::Set(d, static_cast<std::uint8_t>(hn::GetLane(a) * hn::GetLane(b)));
  } else {
    // x86 has no byte multiply, so multiply the even and odd bytes in 16-bit lanes.
    const hn::Repartition<std::uint16_t, D> wide;
    const auto x = hn::BitCast(wide, a);
    const auto y = hn::BitCast(wide, b);
    const auto even = hn::And(hn::Mul(x, y), hn::Set(wide, 0xff));
    const auto odd = hn::ShiftLeft<8>(hn::Mul(hn::ShiftRight<8>(x), hn::ShiftRight<8>(y)));
    return hn::BitCast(d, hn::Or(even, odd));
  }
}

template <ReduceOp Op, class D>
HWY_INLINE hn::Vec<D> combine(D d, hn::Vec<D> a, hn::Vec<D> b) {
  if constexpr (Op == ReduceOp::product) {
    return multiply(d, a, b);
  } else if constexpr (Op == ReduceOp::bit_and) {
    return hn::And(a, b);
  } else if constexpr (Op == ReduceOp::bit_or) {
    return hn::Or(a, b);
  } else if constexpr (Op == ReduceOp::bit_xor) {
    return hn::Xor(a, b);
  } else if constexpr (Op != ReduceOp::min && Op != ReduceOp::max) {
    return hn::Add(a, b);
  } else if constexpr (std::is_integral_v<hn::TFromD<D>>) {
    return Op == ReduceOp::min ? hn::Min(a, b) : hn::Max(a, b);
  } else {
    // Min and Max treat NaN and signed zeros differently on each processor. Here NaN propagates and
    // -0 is less than +0, so the result is also independent of operand order.
    constexpr bool is_min = Op == ReduceOp::min;
    const auto strict = hn::IfThenElse(is_min ? hn::Lt(b, a) : hn::Gt(b, a), b, a);
    const auto tied = hn::IfThenElse(hn::Eq(a, b), is_min ? hn::Or(a, b) : hn::And(a, b), strict);
    return hn::IfThenElse(hn::Eq(b, b), tied, b);
  }
}

// (a & b) + ((a ^ b) >> 1) cannot overflow. It rounds down, so negative results are corrected.
template <class D>
HWY_INLINE hn::Vec<D> average_pair(D d, hn::Vec<D> a, hn::Vec<D> b) {
  using T = hn::TFromD<D>;
  const auto differing = hn::Xor(a, b);
  const auto floor = hn::Add(hn::And(a, b), hn::ShiftRight<1>(differing));
  if constexpr (std::is_signed_v<T>) {
    const auto negative =
        hn::ShiftRight<8 * sizeof(T) - 1>(hn::BitCast(hn::RebindToUnsigned<D>(), floor));
    return hn::Add(floor, hn::And(differing, hn::BitCast(d, negative)));
  } else {
    return floor;
  }
}

// `get_address(k)` returns the address of the vector of input k.
template <class Format, ReduceOp Op, class D, class GetAddress>
HWY_INLINE hn::Vec<D> accumulate(D d, std::size_t input_count, double scale,
                                 GetAddress get_address) {
  auto value = Format::load(d, get_address(0));
  for (std::size_t k = 1; k < input_count; ++k) {
    value = combine<Op>(d, value, Format::load(d, get_address(k)));
  }
  if constexpr (Op == ReduceOp::average || Op == ReduceOp::premultiplied_sum) {
    const auto scale_vector = hn::Set(d, static_cast<hn::TFromD<D>>(scale));
    value = Op == ReduceOp::average ? hn::Div(value, scale_vector) : hn::Mul(value, scale_vector);
  }
  return value;
}

#if HWY_TARGET == HWY_SCALAR
using PairedBFloat16 = BFloat16;
#else
// Two elements per lane, which avoids widening and narrowing across lanes.
struct PairedBFloat16 {
  using Stored = std::uint32_t;
  using Lane = float;
};
#endif

// One vector of the result.
template <class Format, ReduceOp Op, class D, class GetAddress>
HWY_INLINE auto reduce_vector(D d, std::size_t input_count, double scale, GetAddress get_address) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (std::is_same_v<Format, PairedBFloat16>) {
    return interleave_bfloat16(
        d, accumulate<AlternateBFloat16<false>, Op>(d, input_count, scale, get_address),
        accumulate<AlternateBFloat16<true>, Op>(d, input_count, scale, get_address));
  } else
#endif
      if constexpr (Op == ReduceOp::average && std::is_integral_v<typename Format::Lane>) {
    const auto first = Format::load(d, get_address(0));
    return average_pair(d, first, Format::load(d, get_address(1)));
  } else {
    return Format::narrow(d, accumulate<Format, Op>(d, input_count, scale, get_address));
  }
}

constexpr std::size_t line_bytes = 64;

HWY_INLINE void copy_line(std::byte* to, const std::byte* from) {
  const hn::ScalableTag<std::uint8_t> d;
  for (std::size_t offset = 0; offset < line_bytes; offset += hn::MaxLanes(d)) {
    hn::StoreU(hn::LoadU(d, reinterpret_cast<const std::uint8_t*>(from + offset)), d,
               reinterpret_cast<std::uint8_t*>(to + offset));
  }
}

// Vector accesses may be unaligned, but scalar ones may not, and a payload in a socket buffer has
// arbitrary alignment. So the tail is copied through one vector on the stack.
template <class Format, ReduceOp Op>
void reduce_all(const ReduceArgs& args) {
  using Stored = typename Format::Stored;
  using Full = hn::ScalableTag<typename Format::Lane>;
  const Full d;
  const hn::Rebind<Stored, Full> stored;
  constexpr std::size_t width = hn::MaxLanes(Full()) * sizeof(Stored);
  static_assert(line_bytes % width == 0);
  constexpr std::size_t prefetch_distance = 1024;
  const std::size_t full_line_bytes = args.bytes / line_bytes * line_bytes;
  const double scale = args.scale;
  std::byte* const output = args.output;

  // If `to` is a pointer, each iteration also copies one cache line from `from` to `to`.
  const auto reduce_lines = [&](const auto& inputs, auto to, const std::byte* from) HWY_ATTR {
    for (std::size_t first = 0; first < full_line_bytes; first += line_bytes) {
      // The hardware prefetcher keeps too few loads from another core's cache in flight.
      if (first + prefetch_distance < full_line_bytes) {
        for (const std::byte* input : inputs) os::prefetch(input + first + prefetch_distance);
      }
      for (std::size_t line_offset = 0; line_offset < line_bytes; line_offset += width) {
        const std::size_t offset = first + line_offset;
        const auto get_address = [&](std::size_t k) HWY_ATTR {
          return reinterpret_cast<const Stored*>(inputs[k] + offset);
        };
        hn::StoreU(reduce_vector<Format, Op>(d, inputs.size(), scale, get_address), stored,
                   reinterpret_cast<Stored*>(output + offset));
      }
      if constexpr (std::is_pointer_v<decltype(to)>) copy_line(to + first, from + first);
    }
  };
  const bool has_second_output = args.second_output != nullptr;
  std::byte* const to = has_second_output ? args.second_output : args.refill.input;
  const std::byte* const from = has_second_output ? output : args.refill.source;
  std::size_t copied_bytes = 0;
  if (args.inputs.size() != 2) {
    reduce_lines(args.inputs, nullptr, nullptr);
  } else if (const std::array pair{args.inputs[0], args.inputs[1]}; to == nullptr) {
    reduce_lines(pair, nullptr, nullptr);  // The pointers stay in registers.
  } else {
    reduce_lines(pair, to, from);
    copied_bytes = full_line_bytes;
  }

  for (std::size_t offset = full_line_bytes; offset < args.bytes; offset += width) {
    const std::size_t size = std::min(width, args.bytes - offset);
    std::array<Stored, width / sizeof(Stored)> block{};
    const auto get_address = [&](std::size_t k) HWY_ATTR {
      std::memcpy(block.data(), args.inputs[k] + offset, size);
      return block.data();
    };
    hn::StoreU(reduce_vector<Format, Op>(d, args.inputs.size(), scale, get_address), stored,
               block.data());
    std::memcpy(output + offset, block.data(), size);
  }
  if (to != nullptr) copy_bytes(to + copied_bytes, from + copied_bytes, args.bytes - copied_bytes);
}

// Sums quotients and remainders separately, since the sum itself may overflow every type.
template <class T>
void average_scalar(const ReduceArgs& args) {
  using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
  const auto divisor = static_cast<Wide>(args.inputs.size());
  for (std::size_t offset = 0; offset < args.bytes; offset += sizeof(T)) {
    Wide quotient = 0;
    Wide remainder = 0;
    for (const std::byte* input : args.inputs) {
      T value;
      std::memcpy(&value, input + offset, sizeof value);
      if constexpr (sizeof(T) == sizeof(Wide)) {
        quotient += value / divisor;
        remainder += value % divisor;
      } else {
        remainder += value;
      }
    }
    quotient += remainder / divisor;
    if constexpr (std::is_signed_v<T>) {
      remainder %= divisor;
      if (quotient > 0 && remainder < 0) --quotient;
      if (quotient < 0 && remainder > 0) ++quotient;
    }
    const auto result = static_cast<T>(quotient);
    std::memcpy(args.output + offset, &result, sizeof result);
    if (args.second_output != nullptr)
      std::memcpy(args.second_output + offset, &result, sizeof result);
  }
}

template <class T>
void average_integers(ReduceArgs args) {
  const std::size_t input_count = args.inputs.size();
  if (input_count == 2) return reduce_all<Plain<T>, ReduceOp::average>(args);
  if constexpr (sizeof(T) <= 2 || std::is_same_v<T, std::int32_t>) {
    args.scale = static_cast<double>(input_count);
    if (input_count <= max_widened_inputs) return reduce_all<Widened<T>, ReduceOp::average>(args);
  }
  average_scalar<T>(args);
}

template <class Format>
void reduce_floats(ReduceOp op, ReduceArgs args) {
  using enum ReduceOp;
  // Dividing by a power of two gives the same bits as multiplying by its inverse, only slower.
  if (op == average && std::has_single_bit(static_cast<std::uint32_t>(args.scale))) {
    op = premultiplied_sum;
    args.scale = 1 / args.scale;
  }
  if (op == sum) return reduce_all<Format, sum>(args);
  if (op == average) return reduce_all<Format, average>(args);
  if (op == premultiplied_sum) return reduce_all<Format, premultiplied_sum>(args);
  if (op == product) return reduce_all<Format, product>(args);
  if (op == min) return reduce_all<Format, min>(args);
  reduce_all<Format, max>(args);
}

// Wrapping sums and products do not depend on signedness, nor bitwise operations on width.
template <class T>
void reduce_integers(ReduceOp op, const ReduceArgs& args) {
  using enum ReduceOp;
  using Unsigned = Plain<std::make_unsigned_t<T>>;
  if (op == sum) return reduce_all<Unsigned, sum>(args);
  if (op == average) return average_integers<T>(args);
  if (op == product) return reduce_all<Unsigned, product>(args);
  if (op == min) return reduce_all<Plain<T>, min>(args);
  if (op == max) return reduce_all<Plain<T>, max>(args);
  if (op == bit_and) return reduce_all<Plain<std::uint8_t>, bit_and>(args);
  if (op == bit_or) return reduce_all<Plain<std::uint8_t>, bit_or>(args);
  reduce_all<Plain<std::uint8_t>, bit_xor>(args);
}

// Maps the bits of values to integers, of which the lowest is to be selected. They order the values
// as combine() does, and every NaN gets the lowest integer.
template <class T, bool IsMin, class D>
HWY_INLINE hn::Vec<D> get_selection_key(D d, hn::Vec<D> bits) {
  using Bits = hn::TFromD<D>;
  if constexpr (std::is_integral_v<T>) {
    return IsMin ? bits : hn::Not(bits);
  } else {
    const auto magnitude_mask = hn::Set(d, std::numeric_limits<Bits>::max());
    const auto infinity = hn::Set(d, std::bit_cast<Bits>(std::numeric_limits<T>::infinity()));
    const auto ordered = hn::Xor(bits, hn::And(hn::BroadcastSignBit(bits), magnitude_mask));
    return hn::IfThenElse(hn::Gt(hn::And(bits, magnitude_mask), infinity), hn::Not(magnitude_mask),
                          IsMin ? ordered : hn::Not(ordered));
  }
}

// One vector of values and one of their locations. The result is independent of operand order.
template <class T, bool IsMin, class Bits, class GetAddress>
HWY_INLINE void select_located_vector(std::size_t input_count, GetAddress get_address,
                                      Bits* output) {
  const hn::ScalableTag<Bits> d;
  auto value = hn::Zero(d);
  auto location = hn::Zero(d);
  hn::LoadInterleaved2(d, get_address(0), value, location);
  auto key = get_selection_key<T, IsMin>(d, value);
  for (std::size_t k = 1; k < input_count; ++k) {
    auto other_value = hn::Zero(d);
    auto other_location = hn::Zero(d);
    hn::LoadInterleaved2(d, get_address(k), other_value, other_location);
    const auto other_key = get_selection_key<T, IsMin>(d, other_value);
    const auto is_better = hn::Or(
        hn::Lt(other_key, key), hn::And(hn::Eq(other_key, key), hn::Lt(other_location, location)));
    key = hn::IfThenElse(is_better, other_key, key);
    value = hn::IfThenElse(is_better, other_value, value);
    location = hn::IfThenElse(is_better, other_location, location);
  }
  if constexpr (std::is_floating_point_v<T>) {
    const auto nan = hn::Set(d, std::bit_cast<Bits>(std::numeric_limits<T>::quiet_NaN()));
    value = hn::IfThenElse(hn::Eq(key, hn::Set(d, std::numeric_limits<Bits>::min())), nan, value);
  }
  hn::StoreInterleaved2(value, location, d, output);
}

template <class T, bool IsMin>
void select_located(const ReduceArgs& args) {
  using Bits = decltype(Located<T>::location);
  constexpr std::size_t width = hn::MaxLanes(hn::ScalableTag<Bits>()) * sizeof(Located<T>);
  const auto inputs = args.inputs;
  // The emulated targets load interleaved lanes as scalars, which must be aligned.
  const std::size_t full_bytes = HWY_TARGET >= HWY_EMU128 ? 0 : args.bytes / width * width;
  std::byte* const output = args.output;
  for (std::size_t offset = 0; offset != full_bytes; offset += width) {
    const auto get_address = [&](std::size_t k) HWY_ATTR {
      return reinterpret_cast<const Bits*>(inputs[k] + offset);
    };
    select_located_vector<T, IsMin>(inputs.size(), get_address,
                                    reinterpret_cast<Bits*>(output + offset));
  }
  for (std::size_t offset = full_bytes; offset < args.bytes; offset += width) {
    const std::size_t size = std::min(width, args.bytes - offset);
    std::array<Bits, width / sizeof(Bits)> block{};
    const auto get_address = [&](std::size_t k) HWY_ATTR {
      std::memcpy(block.data(), inputs[k] + offset, size);
      return block.data();
    };
    select_located_vector<T, IsMin>(inputs.size(), get_address, block.data());
    std::memcpy(output + offset, block.data(), size);
  }
  if (args.second_output != nullptr) copy_bytes(args.second_output, output, args.bytes);
  if (args.refill.input != nullptr) copy_bytes(args.refill.input, args.refill.source, args.bytes);
}

template <class T>
void reduce_located(ReduceOp op, const ReduceArgs& args) {
  op == ReduceOp::min ? select_located<T, true>(args) : select_located<T, false>(args);
}

void reduce_kernel(DataType type, ReduceOp op, const ReduceArgs& args) {
  switch (type) {
    case DataType::boolean:  // A sum is logical OR. The other reductions match uint8's.
      return reduce_integers<std::uint8_t>(op == ReduceOp::sum ? ReduceOp::max : op, args);
    case DataType::int8:
      return reduce_integers<std::int8_t>(op, args);
    case DataType::uint8:
      return reduce_integers<std::uint8_t>(op, args);
    case DataType::int16:
      return reduce_integers<std::int16_t>(op, args);
    case DataType::uint16:
      return reduce_integers<std::uint16_t>(op, args);
    case DataType::int32:
      return reduce_integers<std::int32_t>(op, args);
    case DataType::uint32:
      return reduce_integers<std::uint32_t>(op, args);
    case DataType::int64:
      return reduce_integers<std::int64_t>(op, args);
    case DataType::uint64:
      return reduce_integers<std::uint64_t>(op, args);
    case DataType::float16:
      return reduce_floats<Float16>(op, args);
    case DataType::bfloat16:
      return reduce_floats<PairedBFloat16>(op, args);
    case DataType::float32:
      return reduce_floats<Plain<float>>(op, args);
    case DataType::float64:
      return reduce_floats<Plain<double>>(op, args);
    case DataType::int32_int32:
      return reduce_located<std::int32_t>(op, args);
    case DataType::int64_int64:
      return reduce_located<std::int64_t>(op, args);
    case DataType::float32_int32:
      return reduce_located<float>(op, args);
    case DataType::float64_int64:
      return reduce_located<double>(op, args);
  }
}

}  // namespace
}  // namespace unisono::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace unisono::kernels {

HWY_EXPORT(reduce_kernel);

void reduce(DataType type, ReduceOp op, const ReduceArgs& args) {
  const os::DefaultFloatModeGuard default_fp_mode;
  HWY_DYNAMIC_DISPATCH(reduce_kernel)(type, op, args);
}

std::vector<std::string> list_instruction_sets() {
  std::vector<std::string> names;
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    names.emplace_back(hwy::TargetName(target));
  }
  return names;
}

void use_instruction_set(const std::string& name) {
  hwy::SetSupportedTargetsForTest(0);
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    if (name == hwy::TargetName(target)) hwy::SetSupportedTargetsForTest(target);
  }
}

}  // namespace unisono::kernels
#endif
