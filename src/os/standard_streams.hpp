// Prevents the library's descriptors from reusing those of the standard streams.
#pragma once

namespace unisono::os {

/// Opens the null device on each of descriptors 0, 1 and 2 that is closed. Call it before creating
/// a descriptor: libuv aborts when it closes one below 3, and a print would corrupt a socket or
/// file there. It also runs when the library is loaded.
void reserve_standard_descriptors() noexcept;

}  // namespace unisono::os
