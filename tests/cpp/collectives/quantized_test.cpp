#include <cmath>
#include <limits>
#include <random>

#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

// Magnitudes vary widely along the buffer, so a single scale would exceed the error bound.
std::vector<float> generate_gradients(std::size_t count, int seed) {
  std::mt19937 random(static_cast<unsigned>(seed));
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) {
    const auto fraction = static_cast<float>(static_cast<std::int32_t>(random())) * 0x1p-31F;
    values[i] = std::ldexp(fraction, static_cast<int>(i / 1000 % 5 * 6) - 12);
  }
  return values;
}

struct ReferenceResult {
  ReferenceResult(std::size_t count, int rank_count) : sums(count), bounds(count) {
    std::vector<double> maxima(count / 128 + 3);  // Per 128 elements, padded.
    for (int rank = 0; rank < rank_count; ++rank) {
      const auto values = generate_gradients(count, rank);
      for (std::size_t i = 0; i < count; ++i) {
        sums[i] += values[i];
        maxima[i / 128 + 1] = std::max<double>(maxima[i / 128 + 1], std::abs(values[i]));
      }
    }
    for (std::size_t i = 0; i < count; ++i) {
      bounds[i] = rank_count * *std::max_element(&maxima[i / 128], &maxima[i / 128 + 2] + 1) / 125;
    }
  }

  std::vector<double> sums;
  std::vector<double> bounds;
};

class Quantized : public ::testing::TestWithParam<TransportMode> {};

TEST_P(Quantized, StaysWithinItsBoundWithTheSameBitsOnAllRanks) {
  for (const int rank_count : {2, 5}) {
    for (const std::size_t count : {0, 1, 129, 333'337}) {
      const ReferenceResult expected(count, rank_count);
      const ReduceOp op = count == 129 || rank_count == 5 ? ReduceOp::average : ReduceOp::sum;
      std::vector<std::vector<float>> results(static_cast<std::size_t>(rank_count));
      run_ranks(rank_count, GetParam(), [&](Group& group) {
        auto& data = results[group.rank()] = generate_gradients(count, group.rank());
        group.all_reduce(data, quantized(op));
      });
      double max_ratio = 0;
      for (std::size_t i = 0; i < count; ++i) {
        const double sum = results[0][i] * (op == ReduceOp::average ? rank_count : 1.0);
        ASSERT_LE(std::abs(sum - expected.sums[i]), expected.bounds[i]) << i << " of " << count;
        max_ratio = std::max(max_ratio, std::abs(sum - expected.sums[i]) / expected.bounds[i]);
      }
      EXPECT_TRUE(count < 129 || max_ratio > 0.01) << "nothing was quantized";
      for (const auto& result : results) EXPECT_TRUE(result == results[0]);
    }
  }
}

TEST_P(Quantized, ResidualsHoldTheEntireRoundingError) {
  constexpr std::size_t count = 20'011;
  constexpr int call_count = 20;
  run_ranks(4, GetParam(), [&](Group& group) {
    const ReferenceResult expected(count, group.size());
    const auto input = generate_gradients(count, group.rank());
    std::vector<float> output(count);
    std::vector<float> residual(count);
    std::vector<double> total(count);
    for (int call = 0; call < call_count; ++call) {
      group.all_reduce(input, output, quantized(ReduceOp::average, residual));
      for (std::size_t i = 0; i < count; ++i) total[i] += 4.0 * output[i];
    }
    group.all_reduce(residual);
    for (std::size_t i = 0; i < count; ++i) {
      ASSERT_NEAR(total[i] + residual[i], call_count * expected.sums[i], expected.bounds[i] / 500)
          << i;
      ASSERT_NEAR(total[i], call_count * expected.sums[i], expected.bounds[i]) << i;
    }
  });
}

TEST_P(Quantized, InfinityAndNanAffectOnlyTheirOwnElements) {
  static constexpr float infinity = std::numeric_limits<float>::infinity();
  run_ranks(3, GetParam(), [](Group& group) {
    std::vector<float> data(1000, 1);
    std::vector<float> residual(data.size());
    if (group.rank() == 0) data[5] = data[700] = infinity;
    if (group.rank() == 1) data[6] = std::numeric_limits<float>::quiet_NaN();
    if (group.rank() == 2) data[7] = data[700] = -infinity;
    group.all_reduce(data, quantized(ReduceOp::sum, residual));
    EXPECT_EQ(data[5], infinity);
    EXPECT_EQ(data[7], -infinity);
    EXPECT_TRUE(std::isnan(data[6]) && std::isnan(data[700]));
    EXPECT_EQ(std::ranges::count_if(data, [](float x) { return std::abs(x - 3) < 0.03; }), 996);
    EXPECT_TRUE(std::ranges::all_of(residual, [](float x) { return std::isfinite(x); }));
  });
}

TEST_P(Quantized, RanksThatDisagreeGetAMismatch) {
  run_ranks(2, GetParam(), [](Group& group) {
    std::vector<float> data(1000);
    const Reduction reduction = group.rank() == 0 ? quantized() : Reduction();
    EXPECT_THAT(
        expect_error_message(ErrorKind::mismatch, [&] { group.all_reduce(data, reduction); }),
        AllOf(HasSubstr("sum, quantized)"), HasSubstr("sum)")));
  });
}

INSTANTIATE_TEST_SUITE_P(Over, Quantized,
                         ::testing::Values(TransportMode::shm, TransportMode::tcp,
                                           TransportMode::mixed),
                         [](const auto& instance) { return get_mode_name(instance.param); });

// The hierarchical algorithm splits a large buffer and its residual into segments.
TEST(HugeQuantized, ResultAndResidualsAddUpAcrossSegments) {
  constexpr std::size_t count = 2'200'003;
  const ReferenceResult expected(count, 3);
  run_ranks(3, TransportMode::mixed, [&](Group& group) {
    auto data = generate_gradients(count, group.rank());
    std::vector<float> residual(count);
    group.all_reduce(data, quantized(ReduceOp::sum, residual));
    group.all_reduce(residual);
    for (std::size_t i = 0; i < count; ++i) {
      ASSERT_NEAR(data[i], expected.sums[i], expected.bounds[i]) << i;
      ASSERT_NEAR(data[i] + residual[i], expected.sums[i], expected.bounds[i] / 500) << i;
    }
  });
}

TEST(QuantizedArguments, AreChecked) {
  run_ranks(1, TransportMode::shm, [](Group& group) {
    std::vector<float> data(4);
    std::vector<float> residual(3);
    std::vector<double> doubles(4);
    const auto get_error = [&](Buffer buffer, Reduction reduction) {
      return expect_error_message(ErrorKind::invalid_argument,
                                  [&] { group.all_reduce(buffer, reduction); });
    };
    EXPECT_THAT(get_error(doubles, quantized()), HasSubstr("not float64"));
    EXPECT_THAT(get_error(data, quantized(ReduceOp::max)), HasSubstr("not max"));
    EXPECT_THAT(get_error(data, quantized(ReduceOp::sum, residual)), HasSubstr("residual has 3"));
    EXPECT_THAT(get_error(data, quantized(ReduceOp::sum, data)), HasSubstr("overlaps"));
    EXPECT_THAT(expect_error_message(ErrorKind::invalid_argument,
                                     [&] { group.reduce(data, data, 0, quantized()); }),
                HasSubstr("only all_reduce"));
  });
}

}  // namespace
}  // namespace unisono::testing
