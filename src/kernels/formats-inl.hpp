// How each element type is loaded into the lanes that arithmetic runs on, and stored again.
// Highway includes this file once for each instruction set, hence the toggling guard.
#if defined(UNISONO_KERNELS_FORMATS) == defined(HWY_TARGET_TOGGLE)
#ifdef UNISONO_KERNELS_FORMATS
#undef UNISONO_KERNELS_FORMATS
#else
#define UNISONO_KERNELS_FORMATS
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace unisono::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Processors disagree on the sign and payload of a NaN that arithmetic produces.
template <class D>
HWY_INLINE hn::Vec<D> canonicalize_nan(D d, hn::Vec<D> v) {
  const hn::RebindToUnsigned<D> bits;
  using Bits = hn::TFromD<decltype(bits)>;
  constexpr auto quiet_nan = static_cast<Bits>(sizeof(Bits) == 4 ? 0x7fc00000 : 0x7ff8000000000000);
  return hn::IfThenElse(hn::Eq(v, v), v, hn::BitCast(d, hn::Set(bits, quiet_nan)));
}

template <class T>
struct Plain {
  using Stored = T;
  using Lane = T;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const T* from) {
    return hn::LoadU(d, from);
  }

  template <class D>
  static HWY_INLINE hn::Vec<D> narrow(D d, hn::Vec<D> v) {
    if constexpr (std::is_floating_point_v<T>) return canonicalize_nan(d, v);
    return v;
  }
};

template <class D>
HWY_INLINE auto load_halves(D /*d*/, const std::uint16_t* from) {
  return hn::PromoteTo(hn::RebindToUnsigned<D>(), hn::LoadU(hn::Rebind<std::uint16_t, D>(), from));
}

template <class D, class V>
HWY_INLINE auto pack_halves(D /*d*/, V bits) {
  return hn::DemoteTo(hn::Rebind<std::uint16_t, D>(), hn::BitCast(hn::RebindToSigned<D>(), bits));
}

// Drops the low `Bits` bits, rounding to nearest and ties to even.
template <int Bits, class U>
HWY_INLINE hn::Vec<U> round_to_even(U u, hn::Vec<U> bits) {
  const auto odd = hn::And(hn::ShiftRight<Bits>(bits), hn::Set(u, 1));
  return hn::ShiftRight<Bits>(hn::Add(hn::Add(bits, odd), hn::Set(u, (1U << (Bits - 1)) - 1)));
}

// Rounds explicitly, because some Highway releases truncate.
struct BFloat16 {
  using Stored = std::uint16_t;
  using Lane = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    return hn::BitCast(d, hn::ShiftLeft<16>(load_halves(d, from)));
  }

  template <class D>
  static HWY_INLINE auto narrow(D d, hn::Vec<D> v) {
    const hn::RebindToUnsigned<D> u;
    return pack_halves(d, round_to_even<16>(u, hn::BitCast(u, canonicalize_nan(d, v))));
  }
};

// The even or the odd elements of a whole vector of bfloat16, left in their 32-bit lanes.
template <bool Odd>
struct AlternateBFloat16 {
  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::uint32_t* from) {
    const hn::RebindToUnsigned<D> u;
    const auto both = hn::LoadU(u, from);
    return hn::BitCast(d, Odd ? hn::And(both, hn::Set(u, 0xffff0000)) : hn::ShiftLeft<16>(both));
  }
};

#if HWY_TARGET != HWY_SCALAR
// The upper halves of the lanes of `even` and `odd`, interleaved, or else their lower halves.
template <bool Upper, class V>
HWY_INLINE V interleave_halves(V even, V odd) {
#if HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128
  return V(Upper ? vtrn2q_u16(even.raw, odd.raw) : vtrn1q_u16(even.raw, odd.raw));
#else
  const hn::DFromV<V> h;
  const hn::Repartition<std::uint32_t, decltype(h)> u;
  return Upper ? hn::OddEven(odd, hn::BitCast(h, hn::ShiftRight<16>(hn::BitCast(u, even))))
               : hn::OddEven(hn::BitCast(h, hn::ShiftLeft<16>(hn::BitCast(u, odd))), even);
#endif
}

// Rounds both in 16-bit lanes. A NaN must be recognizable from its upper 16 bits, which holds for
// any NaN loaded from bfloat16 or produced by arithmetic.
template <class D>
HWY_INLINE auto interleave_bfloat16(D /*d*/, hn::Vec<D> even, hn::Vec<D> odd) {
  const hn::RebindToUnsigned<D> u;
  const hn::Repartition<std::uint16_t, D> h;
  const hn::RebindToSigned<decltype(h)> s;
  const auto upper = interleave_halves<true>(hn::BitCast(h, even), hn::BitCast(h, odd));
  const auto lower = interleave_halves<false>(hn::BitCast(h, even), hn::BitCast(h, odd));
  // The top bit of the average is the carry of lower + 0x7fff + (upper & 1).
  const auto bias = hn::OrAnd(hn::Set(h, 0x7ffe), upper, hn::Set(h, 1));
  const auto rounded = hn::Add(upper, hn::ShiftRight<15>(hn::AverageRound(lower, bias)));
  const auto nan = hn::Gt(hn::And(hn::BitCast(s, upper), hn::Set(s, 0x7fff)), hn::Set(s, 0x7f80));
  return hn::BitCast(u, hn::IfThenElse(hn::RebindMask(h, nan), hn::Set(h, 0x7fc0), rounded));
}
#endif

inline constexpr std::size_t max_widened_inputs = 256;

// Integers of up to 16 bits as float32, which represents the sum of max_widened_inputs values
// exactly, and their average precisely enough that truncation gives the exact quotient.
template <class T>
struct Widened {
  using Stored = T;
  using Lane = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const T* from) {
    return hn::ConvertTo(
        d, hn::PromoteTo(hn::RebindToSigned<D>(), hn::LoadU(hn::Rebind<T, D>(), from)));
  }

  template <class D>
  static HWY_INLINE auto narrow(D /*d*/, hn::Vec<D> v) {
    return hn::DemoteTo(hn::Rebind<T, D>(), hn::ConvertTo(hn::RebindToSigned<D>(), v));
  }
};

// Likewise int32 as float64.
template <>
struct Widened<std::int32_t> {
  using Stored = std::int32_t;
  using Lane = double;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<Stored, D>(), from));
  }

  template <class D>
  static HWY_INLINE auto narrow(D /*d*/, hn::Vec<D> v) {
    return hn::DemoteTo(hn::Rebind<Stored, D>(), v);
  }
};

// Without a conversion instruction, Highway's emulation mishandles infinity and rounding.
struct Float16 {
  using Stored = std::uint16_t;
  using Lane = float;

#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || (HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128)
  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    const hn::Rebind<hwy::float16_t, D> half;
    return hn::PromoteTo(d, hn::LoadU(half, reinterpret_cast<const hwy::float16_t*>(from)));
  }

  template <class D>
  static HWY_INLINE auto narrow(D d, hn::Vec<D> v) {
    return hn::BitCast(hn::Rebind<Stored, D>(),
                       hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), canonicalize_nan(d, v)));
  }
#else
  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    const hn::RebindToUnsigned<D> u;
    const auto bits = load_halves(d, from);
    const auto sign = hn::ShiftLeft<16>(hn::And(bits, hn::Set(u, 0x8000)));
    // Multiplying corrects the exponent's bias, and normalises a subnormal as well.
    const auto shifted = hn::BitCast(d, hn::ShiftLeft<13>(hn::And(bits, hn::Set(u, 0x7fff))));
    const auto magnitude = hn::Mul(shifted, hn::Set(d, 0x1p112F));
    const auto special = hn::IfThenElseZero(hn::Ge(magnitude, hn::Set(d, 0x1p16F)), hn::Inf(d));
    return hn::Or(hn::Or(magnitude, special), hn::BitCast(d, sign));
  }

  template <class D>
  static HWY_INLINE auto narrow(D d, hn::Vec<D> v) {
    const hn::RebindToUnsigned<D> u;
    const auto magnitude = hn::Abs(v);
    const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(u, v)), hn::Set(u, 0x8000));
    const auto normal =
        round_to_even<13>(u, hn::Sub(hn::BitCast(u, magnitude), hn::Set(u, 112U << 23)));
    // The ULP of 0.5 in float32 equals that of a float16 subnormal, so adding 0.5 rounds.
    const auto half = hn::Set(d, 0.5F);
    const auto subnormal = hn::Sub(hn::BitCast(u, hn::Add(magnitude, half)), hn::BitCast(u, half));
    auto bits = hn::IfThenElse(hn::RebindMask(u, hn::Lt(magnitude, hn::Set(d, 0x1p-14F))),
                               subnormal, normal);
    bits = hn::Or(hn::Min(bits, hn::Set(u, 0x7c00)), sign);
    return pack_halves(d,
                       hn::IfThenElse(hn::RebindMask(u, hn::Eq(v, v)), bits, hn::Set(u, 0x7e00)));
  }
#endif
};

}  // namespace unisono::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
