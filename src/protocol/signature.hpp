// The signature of a collective call. Every chunk carries it, and every receiver compares it.
#pragma once

#include <optional>
#include <string>

#include "protocol/call_table.hpp"
#include "transport/link.hpp"
#include "unisono/options.hpp"
#include "unisono/types.hpp"

namespace unisono {

// The fields of FrameHeader::type_bits. Extent takes 2 bits, and `quantized` one.
static_assert(collective_count <= 16 && data_type_count <= 32 && reduce_op_count <= 16);
static_assert(std::to_underlying(Extent::pairwise) < 4 && sizeof(FrameHeader::type_bits) == 2);

struct Signature {
  CallKind kind = CallKind::barrier;
  DataType type = DataType::uint8;
  ReduceOp op = ReduceOp::sum;
  Extent extent_kind = Extent::count;
  bool quantized = false;
  std::int32_t root = -1;
  std::uint32_t format = 0;  // See CallOptions::format.
  std::uint64_t extent = 0;  // At most max_extent.

  // FrameHeader::total_size has the extent, and above it the format.
  static constexpr int extent_bit_count = 64 - format_bit_count;
  static constexpr std::uint64_t max_extent = (std::uint64_t{1} << extent_bit_count) - 1;

  bool operator==(const Signature&) const = default;

  [[nodiscard]] std::uint64_t encode_extent(std::uint64_t value) const {
    return value | std::uint64_t{format} << extent_bit_count;
  }

  void write_to(FrameHeader& header) const {
    header.total_size = encode_extent(extent);
    header.root_or_tag = root;
    header.type_bits = static_cast<std::uint16_t>(
        static_cast<unsigned>(kind) | static_cast<unsigned>(type) << 4 |
        static_cast<unsigned>(op) << 9 | static_cast<unsigned>(extent_kind) << 13 |
        static_cast<unsigned>(quantized) << 15);
  }

  static Signature read_from(const FrameHeader& header) {
    return {.kind = static_cast<CallKind>(header.type_bits & 15),
            .type = static_cast<DataType>(header.type_bits >> 4 & 31),
            .op = static_cast<ReduceOp>(header.type_bits >> 9 & 15),
            .extent_kind = static_cast<Extent>(header.type_bits >> 13 & 3),
            .quantized = (header.type_bits >> 15) != 0,
            .root = header.root_or_tag,
            .format = static_cast<std::uint32_t>(header.total_size >> extent_bit_count),
            .extent = header.total_size & max_extent};
  }

  /// "all_reduce #3 (1024 x float32, sum)"
  [[nodiscard]] std::string describe(std::uint64_t sequence) const;
};

/// A hash of a rank's one-directional calls in one group. Ranks compare it when they vote and
/// close.
struct CallHistory {
  void add(const Signature& signature, std::uint64_t sequence);
  [[nodiscard]] bool empty() const { return last_sequence == 0; }

  /// std::nullopt encodes as the empty string.
  static std::string encode(const std::optional<CallHistory>& history);
  static std::optional<CallHistory> decode(std::string_view data);

  std::uint64_t hash = 0;
  std::uint64_t last_sequence = 0;
  Signature last_call;
};

}  // namespace unisono
