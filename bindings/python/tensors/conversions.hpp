// Conversions for tensors whose memory does not hold the values that the core must see. Creating
// one requires the GIL; applying it does not.
#pragma once

#include "staging/host_staging.hpp"
#include "tensors/tensor.hpp"

namespace unisono::python::tensors {

/// For a view with the negation or conjugation bit.
Conversion make_sign_conversion(const Tensor& tensor);
/// Converts a float8 type to float32 and back, with torch's rounding.
Conversion make_float8_conversion(const TensorType& type);

}  // namespace unisono::python::tensors
