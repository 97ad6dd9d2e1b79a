#include <array>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/quantize.hpp"
#include "kernels/reduce.hpp"
#include "support/ranks.hpp"
#include "support/reference.hpp"

namespace unisono::testing {
namespace {

class Kernels : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { kernels::use_instruction_set(GetParam()); }
  void TearDown() override { kernels::use_instruction_set(""); }

  static Data reduce(DataType type, ReduceOp op, const std::vector<Data>& inputs,
                     double scale = 1) {
    std::vector<const std::byte*> pointers;
    pointers.reserve(inputs.size());
    for (const Data& input : inputs) pointers.push_back(input.data());
    if (op == ReduceOp::average) scale = static_cast<double>(inputs.size());
    Data output(inputs[0].size());
    kernels::reduce(type, op, {pointers, output.data(), output.size(), scale});
    return output;
  }

  template <class T>
  static std::vector<T> reduce(DataType type, ReduceOp op,
                               const std::vector<std::vector<T>>& values) {
    std::vector<Data> inputs;
    for (const auto& input : values) {
      const auto bytes = std::as_bytes(std::span(input));
      inputs.emplace_back(bytes.begin(), bytes.end());
    }
    std::vector<T> result(values[0].size());
    std::memcpy(result.data(), reduce(type, op, inputs).data(), inputs[0].size());
    return result;
  }
};

TEST_P(Kernels, MatchTheReferenceBitwise) {
  std::uint64_t seed = 0;
  for (const DataType type : list_data_types()) {
    for (const ReduceOp op : list_reductions(type)) {
      for (const std::size_t count : {1, 63, 2049}) {
        for (const std::size_t input_count : {2, 3, 4, 7}) {
          std::vector<Data> inputs(op == ReduceOp::premultiplied_sum ? 1 : input_count);
          for (Data& input : inputs) input = generate_data(type, count, ++seed, Values::any);
          ASSERT_TRUE(reduce(type, op, inputs, 0.3) == reference_reduce(type, op, inputs, {0.3}))
              << unisono::name_of(type) << ' ' << unisono::name_of(op) << ' ' << count << " x "
              << input_count;
        }
      }
    }
  }
}

TEST_P(Kernels, AcceptUnalignedBuffers) {
  for (const DataType type : list_data_types()) {
    for (const ReduceOp op : {list_reductions(type)[0], ReduceOp::max}) {
      std::vector<Data> inputs{generate_data(type, 67, 1, Values::any),
                               generate_data(type, 67, 2, Values::any)};
      const Data expected = reference_reduce(type, op, inputs);
      for (Data& input : inputs) input.insert(input.begin(), std::byte{0});
      const std::vector<const std::byte*> pointers{&inputs[0][1], &inputs[1][1]};
      kernels::reduce(type, op, {pointers, &inputs[0][1], expected.size(), 1});
      EXPECT_TRUE(Data(inputs[0].begin() + 1, inputs[0].end()) == expected)
          << unisono::name_of(type);
    }
  }
}

TEST_P(Kernels, RefillAnInputAsTheyReduceIt) {
  for (const DataType type : list_data_types()) {
    for (const ReduceOp op : list_reductions(type)) {
      if (op == ReduceOp::premultiplied_sum) continue;
      std::vector<Data> inputs{generate_data(type, 531, 1, Values::any),
                               generate_data(type, 531, 2, Values::any)};
      const Data next = generate_data(type, 531, 3, Values::any);
      const Data expected = reference_reduce(type, op, inputs);
      const std::vector<const std::byte*> pointers{inputs[0].data(), inputs[1].data()};
      const kernels::Refill refill{inputs[1].data(), next.data()};
      kernels::reduce(type, op, {pointers, inputs[0].data(), next.size(), 2, nullptr, refill});
      EXPECT_TRUE(inputs[0] == expected && inputs[1] == next) << unisono::name_of(type);
    }
  }
}

TEST_P(Kernels, CopyAndRefillAtAnyAddressAndSize) {
  const Data original = generate_data(DataType::uint8, 800, 1, Values::any);
  const Data next = generate_data(DataType::uint8, 800, 2, Values::any);
  for (std::size_t offset = 0; offset < 4 * 70; ++offset) {
    const auto store_hint =
        offset % 2 == 0 ? kernels::StoreHint::cached : kernels::StoreHint::streaming;
    const bool refills = offset % 4 < 2;
    const std::size_t to = offset / 4;
    const std::size_t from = offset / 8;
    for (const std::size_t size : {0, 1, 63, 64, 129, 700}) {
      std::array<Data, 2> actual{Data(800), original};
      auto expected = actual;
      kernels::copy_by_vectors(&actual[0][to], &actual[1][from], size, store_hint,
                               {refills ? &actual[1][from] : nullptr, next.data()});
      std::copy_n(&original[from], size, &expected[0][to]);
      if (refills) std::copy_n(next.data(), size, &expected[1][from]);
      ASSERT_TRUE(actual == expected) << offset << ' ' << size;
    }
  }
}

TEST_P(Kernels, RoundEverySixteenBitValueCorrectly) {
  std::vector<std::uint16_t> all_values(65536);
  std::iota(all_values.begin(), all_values.end(), std::uint16_t{0});
  const auto bytes = std::as_bytes(std::span(all_values));
  for (const DataType type : {DataType::float16, DataType::bfloat16}) {
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::product, ReduceOp::average}) {
      const std::vector<Data> inputs{{bytes.begin(), bytes.end()},
                                     generate_data(type, 65536, 7, Values::any)};
      EXPECT_TRUE(reduce(type, op, inputs) == reference_reduce(type, op, inputs));
    }
  }
}

TEST_P(Kernels, AccumulateSixteenBitFloatsInSinglePrecision) {
  using Halves = std::vector<std::uint16_t>;
  // 2048 + 1 + 1 in float16, and 256 + 1 + 1 in bfloat16. Rounding each sum would lose both ones.
  EXPECT_EQ(reduce<std::uint16_t>(DataType::float16, ReduceOp::sum, {{0x6800}, {0x3c00}, {0x3c00}}),
            Halves{0x6801});
  EXPECT_EQ(
      reduce<std::uint16_t>(DataType::bfloat16, ReduceOp::sum, {{0x4380}, {0x3f80}, {0x3f80}}),
      Halves{0x4381});
}

TEST_P(Kernels, AverageIntegersWithoutOverflowAndTowardZero) {
  EXPECT_EQ(reduce<std::int8_t>(DataType::int8, ReduceOp::average, {{100, -7, 7}, {120, 0, -2}}),
            (std::vector<std::int8_t>{110, -3, 2}));
  EXPECT_EQ(reduce<std::int64_t>(DataType::int64, ReduceOp::average,
                                 {{INT64_MAX, INT64_MIN}, {INT64_MAX - 2, 1}}),
            (std::vector<std::int64_t>{INT64_MAX - 1, INT64_MIN / 2 + 1}));
}

TEST_P(Kernels, IgnoreTheThreadsRoundingMode) {
  const std::vector<Data> inputs{generate_data(DataType::float32, 500, 1, Values::any),
                                 generate_data(DataType::float32, 500, 2, Values::any)};
  const Data expected = reference_reduce(DataType::float32, ReduceOp::sum, inputs);
  std::fesetround(FE_UPWARD);
  const Data result = reduce(DataType::float32, ReduceOp::sum, inputs);
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(result == expected);
}

TEST_P(Kernels, AverageSmallIntegersExactlyForAnyNumberOfInputs) {
  for (const std::size_t input_count : {3, 255, 256, 257, 300}) {
    std::vector<std::vector<std::uint16_t>> inputs(input_count, {65535, 65535});
    inputs[0][1] = 65534;
    EXPECT_EQ(reduce(DataType::uint16, ReduceOp::average, inputs),
              (std::vector<std::uint16_t>{65535, 65534}))
        << input_count;
  }
}

// A scalar implementation of the format in quantize.hpp.
Data reference_pack(std::span<const float> values) {
  Data packed(kernels::get_packed_bytes(values.size()));
  for (std::size_t first = 0; first < values.size(); first += kernels::values_per_block) {
    const auto block = slice(values, first, kernels::values_per_block);
    std::byte* to = &packed[kernels::get_packed_bytes(first)];
    float scale = 0;
    for (const float x : block) scale = std::isfinite(x) ? std::max(scale, std::abs(x)) : scale;
    std::memcpy(to, &scale, sizeof scale);
    to += sizeof scale;
    for (const float x : block) {
      float code = x == 0 ? 0 : std::nearbyint(x / scale * 126);
      if (!std::isfinite(x)) code = std::isnan(x) ? -128 : std::copysign(127.0F, x);
      *to++ = static_cast<std::byte>(static_cast<int>(code));
    }
  }
  return packed;
}

float reference_unpack(const Data& packed, std::size_t index) {
  const std::byte* block = &packed[index / kernels::values_per_block * kernels::packed_block_bytes];
  float scale = 0;
  std::memcpy(&scale, block, sizeof scale);
  const auto code = static_cast<float>(
      static_cast<std::int8_t>(block[sizeof scale + index % kernels::values_per_block]));
  if (code == -128) return std::bit_cast<float>(0x7fc00000);
  return std::abs(code) == 127 ? std::copysign(HUGE_VALF, code) : code / 126 * scale;
}

TEST_P(Kernels, QuantizeLikeTheReferenceAtAnyMagnitude) {
  constexpr std::size_t count = 1001;
  for (const int exponent : {0, -140, 120}) {
    for (const Values kind : {Values::any, Values::moderate}) {
      std::vector<float> values(count);
      std::memcpy(values.data(), generate_data(DataType::float32, count, 3, kind).data(),
                  4 * count);
      for (float& x : values)
        x = std::abs(x) < 9 || !std::isfinite(x) ? std::ldexp(x, exponent) : 0;
      std::fill_n(values.begin(), kernels::values_per_block, 0.0F);
      Data packed(kernels::get_packed_bytes(count));
      kernels::quantize({DataType::float32, std::as_bytes(std::span(values)), packed.data()});
      ASSERT_TRUE(packed == reference_pack(values)) << exponent;

      std::vector<float> unpacked(count);
      kernels::dequantize(DataType::float32, packed.data(),
                          std::as_writable_bytes(std::span(unpacked)));
      std::vector<float> averages(count);
      for (std::size_t i = 0; i < count; ++i) {
        ASSERT_EQ(std::bit_cast<std::uint32_t>(unpacked[i]),
                  std::bit_cast<std::uint32_t>(reference_unpack(packed, i)));
        averages[i] = (values[i] + unpacked[i] + unpacked[i]) / 3;
      }
      const std::vector<const std::byte*> addends(2, packed.data());
      Data result(packed.size());
      kernels::quantize({DataType::float32, std::as_bytes(std::span(values)), result.data(),
                         nullptr, addends, 3});
      EXPECT_TRUE(result == reference_pack(averages)) << exponent;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, Kernels, ::testing::ValuesIn(kernels::list_instruction_sets()),
                         [](const auto& instance) { return instance.param; });

}  // namespace
}  // namespace unisono::testing
