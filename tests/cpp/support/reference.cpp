#include "support/reference.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

namespace unisono::testing {
namespace {

// With constant sizes there is no call for a sanitizer to intercept.
void copy_element(void* to, const void* from, std::size_t width) {
  if (width == 1) std::memcpy(to, from, 1);
  if (width == 2) std::memcpy(to, from, 2);
  if (width == 4) std::memcpy(to, from, 4);
  if (width == 8) std::memcpy(to, from, 8);
}

std::uint64_t read_bits(const Data& data, std::size_t index, std::size_t width) {
  std::uint64_t bits = 0;
  copy_element(&bits, &data[index * width], width);
  return bits;
}

void write_bits(Data& data, std::size_t index, std::size_t width, std::uint64_t bits) {
  copy_element(&data[index * width], &bits, width);
}

int get_fraction_bits(DataType type) { return type == DataType::float16 ? 10 : 7; }

double to_real(DataType type, std::uint64_t bits) {
  if (type == DataType::float64) return std::bit_cast<double>(bits);
  if (type == DataType::float32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  const int fraction_bits = get_fraction_bits(type);
  const int max_exponent = 0x7fff >> fraction_bits;
  const int exponent = static_cast<int>(bits >> fraction_bits) & max_exponent;
  const auto fraction = static_cast<double>(bits & ((1U << fraction_bits) - 1));
  double magnitude = std::ldexp(fraction + (exponent != 0 ? 1 << fraction_bits : 0),
                                std::max(exponent, 1) - max_exponent / 2 - fraction_bits);
  if (exponent == max_exponent)
    magnitude = fraction == 0 ? HUGE_VAL : std::numeric_limits<double>::quiet_NaN();
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

std::uint64_t from_real(DataType type, double value) {
  const bool nan = std::isnan(value);
  if (type == DataType::float64)
    return nan ? 0x7ff8000000000000 : std::bit_cast<std::uint64_t>(value);
  if (type == DataType::float32) {
    return nan ? 0x7fc00000 : std::bit_cast<std::uint32_t>(static_cast<float>(value));
  }
  const int fraction_bits = get_fraction_bits(type);
  const int max_exponent = 0x7fff >> fraction_bits;
  const std::uint64_t infinity = static_cast<std::uint64_t>(max_exponent) << fraction_bits;
  if (nan) return infinity | 1U << (fraction_bits - 1);
  const std::uint64_t sign = std::signbit(value) ? 0x8000 : 0;
  if (value == 0 || std::isinf(value)) return sign | (value == 0 ? 0 : infinity);
  const int exponent = std::max(std::ilogb(value) + max_exponent / 2, 1);
  const double units =
      std::nearbyint(std::ldexp(std::abs(value), max_exponent / 2 + fraction_bits - exponent));
  const auto bits = (static_cast<std::uint64_t>(exponent - 1) << fraction_bits) +
                    static_cast<std::uint64_t>(units);
  return sign | std::min(bits, infinity);
}

template <class Real>
Real combine_reals(ReduceOp op, Real a, Real b) {
  if (op == ReduceOp::product) return a * b;
  if (op != ReduceOp::min && op != ReduceOp::max) return a + b;
  if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<Real>::quiet_NaN();
  const bool a_is_less = a == b ? std::signbit(a) : a < b;
  return a_is_less == (op == ReduceOp::min) ? a : b;
}

template <class Real>
std::uint64_t reduce_reals(DataType type, ReduceOp op, const std::vector<std::uint64_t>& column,
                           const std::vector<double>& factors) {
  Real result = 0;
  for (std::size_t i = 0; i < column.size(); ++i) {
    auto value = static_cast<Real>(to_real(type, column[i]));
    if (op == ReduceOp::premultiplied_sum) {
      value =
          static_cast<Real>(to_real(type, from_real(type, value * static_cast<Real>(factors[i]))));
    }
    result = i == 0 ? value : combine_reals(op, result, value);
  }
  if (op == ReduceOp::average) result /= static_cast<Real>(column.size());
  return from_real(type, result);
}

// Long division on the sum, which is kept as two 32-bit halves that cannot overflow.
std::uint64_t average_integers(const std::vector<std::uint64_t>& column, bool is_signed) {
  constexpr std::int64_t base = std::int64_t{1} << 32;
  std::int64_t high = 0;
  std::int64_t low = 0;
  for (const std::uint64_t value : column) {
    high +=
        is_signed ? static_cast<std::int64_t>(value) >> 32 : static_cast<std::int64_t>(value >> 32);
    low += static_cast<std::int64_t>(value & 0xffffffff);
  }
  high += low / base;
  low %= base;
  const bool negative = high < 0;
  if (negative) {
    high = -high - 1;
    low = base - low;
  }
  const auto n = std::ssize(column);
  const auto magnitude = (static_cast<std::uint64_t>(high / n) << 32) +
                         static_cast<std::uint64_t>((high % n * base + low) / n);
  return negative ? 0 - magnitude : magnitude;
}

std::uint64_t reduce_integers(DataType type, ReduceOp op, std::vector<std::uint64_t>& column) {
  const bool is_signed = name_of(type).starts_with("int");
  const std::size_t unused_bits = 64 - 8 * size_of(type);
  if (is_signed) {
    for (auto& value : column) {
      value = static_cast<std::uint64_t>(static_cast<std::int64_t>(value << unused_bits) >>
                                         unused_bits);
    }
  }
  if (op == ReduceOp::average) return average_integers(column, is_signed);
  const std::uint64_t sign_bit = is_signed ? std::uint64_t{1} << 63 : 0;
  std::uint64_t result = column[0];
  for (std::size_t i = 1; i < column.size(); ++i) {
    const std::uint64_t value = column[i];
    if (op == ReduceOp::sum) result += value;
    if (op == ReduceOp::product) result *= value;
    if (op == ReduceOp::min) result = std::min(result ^ sign_bit, value ^ sign_bit) ^ sign_bit;
    if (op == ReduceOp::max) result = std::max(result ^ sign_bit, value ^ sign_bit) ^ sign_bit;
    if (op == ReduceOp::bit_and) result &= value;
    if (op == ReduceOp::bit_or) result |= value;
    if (op == ReduceOp::bit_xor) result ^= value;
  }
  return type == DataType::boolean && result != 0 ? 1 : result;
}

// Random bits alone would almost never be special, nor close enough for rounding to matter.
std::uint64_t generate_real(DataType type, std::mt19937_64& random) {
  static constexpr std::array special{0.0,
                                      -0.0,
                                      1.0,
                                      std::numeric_limits<double>::infinity(),
                                      -std::numeric_limits<double>::infinity(),
                                      std::numeric_limits<double>::quiet_NaN()};
  const std::uint64_t bits = random();
  if (bits % 64 == 0) return from_real(type, special[(bits >> 8) % special.size()]);
  if (bits % 64 < 16) return random();
  return from_real(type, static_cast<double>(static_cast<std::int64_t>(bits)) * 0x1p-61);
}

DataType get_value_type(DataType located_type) {
  using enum DataType;
  return std::array{int32, int64, float32,
                    float64}[static_cast<int>(located_type) - number_type_count];
}

// Half of the values are one of two constants, so that locations decide often.
Data generate_located(DataType type, std::size_t count, std::uint64_t seed, Values values) {
  const DataType value_type = get_value_type(type);
  const std::size_t width = size_of(value_type);
  Data data = generate_data(value_type, 2 * count, seed, values);
  std::mt19937_64 random(seed);
  for (std::size_t i = 0; i < count; ++i) {
    if (random() % 2 == 0) write_bits(data, 2 * i, width, random() % 2);
    write_bits(data, 2 * i + 1, width, random());
  }
  return data;
}

// Reduces the values, and then takes the minimum location among the inputs that equal the result.
Data reduce_located(DataType type, ReduceOp op, const std::vector<Data>& inputs) {
  const DataType value_type = get_value_type(type);
  const std::size_t width = size_of(value_type);
  Data result = reference_reduce(value_type, op, inputs);
  std::vector<std::uint64_t> locations;
  for (std::size_t i = 0; i < result.size() / width; i += 2) {
    locations.clear();
    for (const Data& input : inputs) {
      std::uint64_t value = read_bits(input, i, width);
      if (is_floating(value_type)) value = from_real(value_type, to_real(value_type, value));
      if (value == read_bits(result, i, width)) locations.push_back(read_bits(input, i + 1, width));
    }
    const DataType location_type = width == 4 ? DataType::int32 : DataType::int64;
    write_bits(result, i + 1, width, reduce_integers(location_type, ReduceOp::min, locations));
  }
  return result;
}

}  // namespace

Data generate_data(DataType type, std::size_t count, std::uint64_t seed, Values values) {
  if (has_location(type)) return generate_located(type, count, seed, values);
  static constexpr std::array exact_values{-2.0, -1.0, -0.5, 0.5, 1.0, 2.0, 1.0, -1.0};
  std::mt19937_64 random(seed);
  Data data(count * size_of(type));
  for (std::size_t i = 0; i < count; ++i) {
    std::uint64_t bits = random();
    if (type == DataType::boolean) bits &= 1;
    if (is_floating(type)) {
      bits = values == Values::moderate ? from_real(type, exact_values[bits % exact_values.size()])
                                        : generate_real(type, random);
    }
    write_bits(data, i, size_of(type), bits);
  }
  return data;
}

Data reference_reduce(DataType type, ReduceOp op, const std::vector<Data>& inputs,
                      const std::vector<double>& factors) {
  if (has_location(type)) return reduce_located(type, op, inputs);
  const std::size_t width = size_of(type);
  Data result(inputs[0].size());
  std::vector<std::uint64_t> column(inputs.size());
  for (std::size_t i = 0; i < result.size() / width; ++i) {
    for (std::size_t k = 0; k < inputs.size(); ++k) column[k] = read_bits(inputs[k], i, width);
    if (type == DataType::float64) {
      write_bits(result, i, width, reduce_reals<double>(type, op, column, factors));
    } else if (is_floating(type)) {
      write_bits(result, i, width, reduce_reals<float>(type, op, column, factors));
    } else {
      write_bits(result, i, width, reduce_integers(type, op, column));
    }
  }
  return result;
}

std::vector<DataType> list_data_types() {
  std::vector<DataType> types(data_type_count);
  for (int i = 0; i < data_type_count; ++i) types[i] = static_cast<DataType>(i);
  return types;
}

std::vector<ReduceOp> list_reductions(DataType type) {
  std::vector<ReduceOp> ops;
  for (int i = 0; i < reduce_op_count; ++i) {
    if (supports(type, static_cast<ReduceOp>(i))) ops.push_back(static_cast<ReduceOp>(i));
  }
  return ops;
}

}  // namespace unisono::testing
