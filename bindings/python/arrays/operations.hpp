// The collective and point-to-point operations of `unisono.Group`.
#pragma once

#include "group.hpp"
#include "interpreter.hpp"

namespace unisono::python::arrays {

void bind_operations(nb::class_<PyGroup>& group);

}  // namespace unisono::python::arrays
