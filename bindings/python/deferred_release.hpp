// Keeps Python objects alive until an operation completes. Both functions require the GIL, and the
// library's threads never need it.
#pragma once

#include <memory>

#include "unisono/work.hpp"

namespace unisono::python {

/// Keeps `resources` until a release_completed_resources() after `work` has completed.
void release_after(const Work& work, std::shared_ptr<void> resources) noexcept;
void release_completed_resources();

}  // namespace unisono::python
