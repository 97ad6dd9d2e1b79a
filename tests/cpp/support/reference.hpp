// Seeded data and scalar reference reductions. Shares no code with the kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "unisono/types.hpp"

namespace unisono::testing {

using Data = std::vector<std::byte>;

enum class Values : std::uint8_t {
  any,       // Any bit pattern, including subnormals, infinity and NaN.
  moderate,  // Floats whose sums and products are exact in any order, for up to 16 ranks.
};

Data generate_data(DataType type, std::size_t count, std::uint64_t seed, Values values);

/// Combines from left to right. A pre-multiplied sum takes `factors`, one for each input.
Data reference_reduce(DataType type, ReduceOp op, const std::vector<Data>& inputs,
                      const std::vector<double>& factors = {});

std::vector<DataType> list_data_types();
std::vector<ReduceOp> list_reductions(DataType type);

}  // namespace unisono::testing
