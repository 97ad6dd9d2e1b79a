// How an operation uses a buffer.
#pragma once

#include <cstdint>

namespace unisono::python {

enum class Access : std::uint8_t { read, write, read_write };

constexpr bool is_read(Access access) { return access != Access::write; }
constexpr bool is_written(Access access) { return access != Access::read; }

}  // namespace unisono::python
