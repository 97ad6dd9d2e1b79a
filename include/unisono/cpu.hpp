// The processors that are available to this process.
#pragma once

#include "unisono/export.hpp"

namespace unisono {

/// The number of threads that this process can run in parallel: the cores in its affinity mask,
/// limited by its container's CPU quota, rounded down. At least 1.
UNISONO_EXPORT int get_usable_core_count();

}  // namespace unisono
