// c10d's operations on tensors, as functions of the module.
#pragma once

#include "interpreter.hpp"

namespace unisono::python::tensors {

void bind_operations(nb::module_& module);

}  // namespace unisono::python::tensors
