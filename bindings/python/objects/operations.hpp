// The operations of `unisono.Group` on Python objects.
#pragma once

#include "group.hpp"
#include "interpreter.hpp"

namespace unisono::python::objects {

void bind_collectives(nb::class_<PyGroup>& group);
void bind_messages(nb::class_<PyGroup>& group);

}  // namespace unisono::python::objects
