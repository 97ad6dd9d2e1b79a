// Python objects that are looked up once, and never released.
#pragma once

#include "interpreter.hpp"

namespace unisono::python {

/// Returns the first result of `create`, which must be a lambda of its own. The GIL guards it: a
/// static initializer could deadlock, because an import releases the GIL.
template <class Create>
nb::handle get_cached(Create create) {
  static nb::handle cache;
  if (!cache.is_valid()) cache = nb::object(create()).release();
  return cache;
}

/// None if `object` has no attribute `dtype`.
inline nb::object get_dtype_attribute(nb::handle object) {
  return nb::getattr(object, get_cached([] { return nb::str("dtype"); }), nb::none());
}

}  // namespace unisono::python
