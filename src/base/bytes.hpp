#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>

namespace unisono {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

inline constexpr std::size_t KiB = 1024;
inline constexpr std::size_t MiB = 1024 * KiB;

inline ConstBytes to_bytes(std::string_view text) { return std::as_bytes(std::span(text)); }

inline std::string_view to_string_view(ConstBytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// memcpy that accepts null pointers if `size` is 0, and skips the copy if the pointers are equal.
inline void copy_bytes(std::byte* destination, const std::byte* source, std::size_t size) {
  if (size != 0 && destination != source) std::memcpy(destination, source, size);
}

/// The part of [offset, offset + size) that lies within `bytes`.
template <class Byte>
std::span<Byte> slice(std::span<Byte> bytes, std::size_t offset, std::size_t size) {
  offset = std::min(offset, bytes.size());
  return bytes.subspan(offset, std::min(size, bytes.size() - offset));
}

constexpr std::size_t divide_up(std::size_t value, std::size_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return divide_up(value, unit) * unit;
}

}  // namespace unisono
