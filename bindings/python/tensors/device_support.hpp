// What unisono.torch._devices needs from the core, beyond the operations on host tensors.
#pragma once

#include "interpreter.hpp"

namespace unisono::python::tensors {

void bind_device_support(nb::module_& module);

}  // namespace unisono::python::tensors
