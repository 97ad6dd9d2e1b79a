// A private copy of an operation's input, for when it cannot be read in place.
#pragma once

#include <cstdint>
#include <vector>

#include "base/bytes.hpp"

namespace unisono {

/// An address range, and the rank whose block it holds.
struct Region {
  explicit Region(ConstBytes bytes, int owner_rank = 0)
      : begin(reinterpret_cast<std::uintptr_t>(bytes.data())),
        end(begin + bytes.size()),
        rank(owner_rank) {}

  auto operator<=>(const Region&) const = default;
  [[nodiscard]] bool overlaps(const Region& other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }

  std::uintptr_t begin;
  std::uintptr_t end;
  int rank;
};

class InputCopy {
 public:
  /// Call first, with the total size of the blocks, so that their copies do not move.
  void reserve(std::size_t size) { bytes_.reserve(size); }
  /// Returns the copy of `block`.
  Bytes append(ConstBytes block) {
    bytes_.insert(bytes_.end(), block.begin(), block.end());
    return get_bytes().last(block.size());
  }
  Bytes get_bytes() { return bytes_; }

 private:
  std::vector<std::byte> bytes_;
};

}  // namespace unisono
