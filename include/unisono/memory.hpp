// Hints to the operating system about a program's memory.
#pragma once

#include "unisono/types.hpp"

namespace unisono {

/// Requests huge pages for a large `buffer` that has not been written yet, which makes its first
/// use several times faster. The contents are unchanged. It has an effect only on Linux.
UNISONO_EXPORT void prefer_huge_pages(const Buffer& buffer);

}  // namespace unisono
