#include "objects/packet.hpp"

#include <array>
#include <cstring>
#include <format>

#include "staging/scratch.hpp"
#include "unisono/error.hpp"

namespace unisono::python::objects {
namespace {

// In a message, a large segment starts at a multiple of this, so that arrays are aligned.
constexpr std::size_t segment_alignment = 64;

// A size of each segment follows it, as uint64.
struct HeadPrefix {
  Encoding encoding;
  std::uint32_t segment_count = 0;
};

std::size_t get_padding_bytes(std::size_t offset) { return (0 - offset) % segment_alignment; }

// Removes `size` bytes from the front of `data`, and returns them.
ConstBytes take_bytes(ConstBytes& data, std::uint64_t size) {
  if (size > data.size()) throw_malformed_packet();
  return std::exchange(data, data.subspan(size)).first(size);
}

template <class T>
T take_value(ConstBytes& data) {
  T value;
  std::memcpy(&value, take_bytes(data, sizeof value).data(), sizeof value);
  return value;
}

}  // namespace

void throw_malformed_packet() {
  throw Error(ErrorKind::mismatch, "the received data is not a serialized Python object");
}

std::shared_ptr<std::byte> allocate_block(std::size_t size) {
  // The margin covers the table of sizes and the padding of a message.
  if (size > max_object_bytes + max_object_bytes / 8) {
    throw Error(ErrorKind::system, std::format("an object of {} bytes exceeds the limit of {}",
                                               size, max_object_bytes));
  }
  // The program may keep the object, so a much larger pooled block would be wasted.
  return allocate_scratch(size, size + size / 4);
}

OutgoingPacket::OutgoingPacket(Encoding encoding, std::span<const ConstBytes> segments) {
  std::size_t head_bytes = sizeof(HeadPrefix) + segments.size() * sizeof(std::uint64_t);
  for (const ConstBytes segment : segments)
    segment.size() < min_large_segment_bytes ? void(head_bytes += segment.size())
                                             : large_segments.push_back(segment);
  head.reserve(head_bytes);
  const auto append = [&](const void* data, std::size_t size) {
    head.append(static_cast<const char*>(data), size);
  };
  const HeadPrefix prefix{encoding, static_cast<std::uint32_t>(segments.size())};
  append(&prefix, sizeof prefix);
  for (const ConstBytes segment : segments) {
    const std::uint64_t size = segment.size();
    append(&size, sizeof size);
  }
  for (const ConstBytes segment : segments) {
    if (segment.size() < min_large_segment_bytes) append(segment.data(), segment.size());
  }
}

std::vector<ConstBuffer> OutgoingPacket::get_message_parts() const {
  static constexpr std::array<std::byte, segment_alignment> zeros{};
  std::vector<ConstBuffer> parts{ConstBuffer(head)};
  for (const ConstBytes segment : large_segments) {
    parts.emplace_back(zeros.data(), get_padding_bytes(parts.back().count));
    parts.emplace_back(segment);
  }
  return parts;
}

std::size_t IncomingPacket::parse_table(ConstBytes data) {
  ConstBytes rest = data;
  const auto prefix = take_value<HeadPrefix>(rest);
  encoding = prefix.encoding;
  ConstBytes sizes = take_bytes(rest, std::uint64_t{prefix.segment_count} * sizeof(std::uint64_t));
  segments.resize(prefix.segment_count);
  for (std::size_t index = 0; index < segments.size(); ++index) {
    if (const auto size = take_value<std::uint64_t>(sizes); size < min_large_segment_bytes) {
      segments[index].bytes = take_bytes(rest, size);
    } else {
      large_segments_.push_back({index, size});
    }
  }
  return data.size() - rest.size();
}

void IncomingPacket::parse_head(ConstBytes head) {
  if (parse_table(head) != head.size()) throw_malformed_packet();
}

void IncomingPacket::parse_message(const std::shared_ptr<std::byte>& message, std::size_t size) {
  ConstBytes rest(message.get(), size);
  take_bytes(rest, parse_table(rest));
  for (const auto [index, segment_bytes] : large_segments_) {
    take_bytes(rest, get_padding_bytes(size - rest.size()));
    std::byte* data = message.get() + (size - rest.size());
    segments[index] = {take_bytes(rest, segment_bytes), {message, data}};
  }
}

Buffer IncomingPacket::allocate_next_segment() {
  if (allocated_count_ == large_segments_.size()) return {};
  const auto [index, size] = large_segments_[allocated_count_++];
  Segment& segment = segments[index];
  segment.memory = allocate_block(size);
  segment.bytes = {segment.memory.get(), size};
  return {segment.memory.get(), size};
}

}  // namespace unisono::python::objects
