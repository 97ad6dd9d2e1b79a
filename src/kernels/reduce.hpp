// Element-wise reductions, vectorised for the processor that they run on.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/copy.hpp"
#include "unisono/types.hpp"

namespace unisono::kernels {

struct ReduceArgs {
  std::span<const std::byte* const> inputs;  // One or more, combined from left to right.
  std::byte* output;                         // May be one of the inputs.
  std::size_t bytes;
  double scale;  // The integer divisor of an average, or the factor of a premultiplied sum.
  std::byte* second_output = nullptr;  // Optional. May also be one of the inputs.
  Refill refill = {};  // Not with second_output, or an integer average of over two inputs.
};

/// Buffers need no alignment. 16-bit floats accumulate in float32 and round once. Every NaN comes
/// out with the same bits. An average of integers divides by the number of inputs, rounds toward
/// zero and cannot overflow.
void reduce(DataType type, ReduceOp op, const ReduceArgs& args);

/// The instruction sets that this processor supports, starting with the one in use.
std::vector<std::string> list_instruction_sets();
/// For tests: selects an entry of the initial result of list_instruction_sets().
void use_instruction_set(const std::string& name);

}  // namespace unisono::kernels
