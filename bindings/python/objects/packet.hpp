// The wire format of a serialized object. Nothing here needs the GIL.
//
// An object is a list of segments, such as a pickle and its out-of-band buffers. Its head has the
// encoding, the segments' sizes and the small segments. Large segments are transferred separately,
// from the object's own memory into the memory that the received object keeps.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "unisono/types.hpp"

namespace unisono::python::objects {

using ConstBytes = std::span<const std::byte>;

inline constexpr std::size_t max_object_bytes = std::size_t{16} << 30;
/// Copying a smaller segment costs less than transferring it separately.
inline constexpr std::size_t min_large_segment_bytes = std::size_t{32} << 10;

/// Uninitialized memory for received data. Throws if `size` exceeds what an object may have.
std::shared_ptr<std::byte> allocate_block(std::size_t size);

struct Encoding {
  enum class Kind : std::uint8_t {
    pickle,   // The pickle, and its out-of-band buffers.
    integer,  // An int64.
    real,     // A float64.
    bytes,
    array,  // A NumPy array in C order: its shape as int64, and its elements.
  };

  Kind kind = Kind::pickle;
  // Of an array's elements.
  DataType type = DataType::uint8;
  bool is_complex = false;
  std::uint8_t padding = 0;
};

struct OutgoingPacket {
  OutgoingPacket() = default;
  /// Keeps pointers to the large `segments`.
  OutgoingPacket(Encoding encoding, std::span<const ConstBytes> segments);

  /// The parts of a message that holds the whole packet.
  [[nodiscard]] std::vector<ConstBuffer> get_message_parts() const;

  std::string head;
  std::vector<ConstBytes> large_segments;
};

struct Segment {
  ConstBytes bytes;
  /// Points to the first byte of a large segment, and owns it. Null for a small one.
  std::shared_ptr<std::byte> memory = nullptr;
};

class IncomingPacket {
 public:
  /// Keeps pointers into `head`. The large segments have no memory yet.
  void parse_head(ConstBytes head);
  /// Parses the concatenation of OutgoingPacket::get_message_parts().
  void parse_message(const std::shared_ptr<std::byte>& message, std::size_t size);
  /// Allocates the next large segment. Returns an empty buffer if none is left.
  Buffer allocate_next_segment();

  Encoding encoding;
  std::vector<Segment> segments;

 private:
  /// Returns the size of the head, which `data` starts with.
  std::size_t parse_table(ConstBytes data);

  struct LargeSegment {
    std::size_t index;
    std::size_t size;
  };
  std::vector<LargeSegment> large_segments_;
  std::size_t allocated_count_ = 0;
};

[[noreturn]] void throw_malformed_packet();

}  // namespace unisono::python::objects
