// Serialization of all data that leaves the process: fixed widths, little-endian.
#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <type_traits>

#include "base/bytes.hpp"
#include "unisono/error.hpp"

namespace unisono::wire {

template <std::integral T>
void store(std::byte* destination, T value) {
  const auto bits = static_cast<std::make_unsigned_t<T>>(value);
  for (std::size_t i = 0; i < sizeof(T); ++i)
    destination[i] = static_cast<std::byte>(bits >> (8 * i));
}

template <std::integral T>
T load(const std::byte* source) {
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < sizeof(T); ++i)
    bits |= std::to_integer<std::uint64_t>(source[i]) << (8 * i);
  return static_cast<T>(bits);
}

/// Folds `value` into `hash`, the same way on every system (SplitMix64's finaliser).
constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  hash += value + 0x9e3779b97f4a7c15;
  hash = (hash ^ (hash >> 30)) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ (hash >> 27)) * 0x94d049bb133111eb;
  return hash ^ (hash >> 31);
}

constexpr std::uint64_t mix(std::uint64_t hash, std::string_view text) {
  for (const char character : text) hash = mix(hash, static_cast<unsigned char>(character));
  return hash;
}

class Writer {
 public:
  template <std::integral T>
  Writer& write_integer(T value) {
    data_.resize(data_.size() + sizeof(T));
    store(reinterpret_cast<std::byte*>(data_.data() + data_.size() - sizeof(T)), value);
    return *this;
  }

  Writer& write_string(std::string_view value) {
    write_integer(static_cast<std::uint32_t>(value.size()));
    data_ += value;
    return *this;
  }

  std::string take_data() { return std::move(data_); }

 private:
  std::string data_;
};

/// Reads the output of a Writer. Throws if the data is truncated.
class Reader {
 public:
  explicit Reader(std::string_view data) : remaining_(data) {}

  template <std::integral T>
  T read_integer() {
    return load<T>(to_bytes(consume(sizeof(T))).data());
  }

  std::string_view read_string() { return consume(read_integer<std::uint32_t>()); }
  std::string_view read_remainder() { return consume(remaining_.size()); }
  [[nodiscard]] bool empty() const { return remaining_.empty(); }

 private:
  std::string_view consume(std::size_t size) {
    if (size > remaining_.size()) throw Error(ErrorKind::system, "received a truncated message");
    const auto front = remaining_.substr(0, size);
    remaining_.remove_prefix(size);
    return front;
  }

  std::string_view remaining_;
};

/// Covers frames, handshakes, store requests, the shared-memory layout and algorithm selection.
inline constexpr std::uint16_t version = 7;

}  // namespace unisono::wire
