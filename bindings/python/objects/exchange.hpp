// Transfers packets of any sizes with the group's collectives. Nothing here needs the GIL.
//
// The first collective has an envelope of fixed size for each packet. It holds a short head, so a
// small object needs nothing else. It also tells all ranks how many collectives follow: one for the
// long heads, and one for each index of a large segment.
#pragma once

#include <array>

#include "objects/packet.hpp"
#include "unisono/group.hpp"

namespace unisono::python::objects {

enum class Pattern : std::uint8_t { broadcast, scatter, all_to_all, all_gather, gather };

/// The calls that start with an all_gather of envelopes, which the core cannot tell apart.
struct CallIdentity {
  bool operator==(const CallIdentity&) const = default;

  std::uint16_t name_index = 0;
  std::uint16_t op_index = 0;
  std::int32_t root = -1;
};

class Exchange {
 public:
  /// `outgoing` has the packets that this rank sends: none, one, or one for each rank.
  Exchange(Group& group, Pattern pattern, CallIdentity call,
           std::span<const OutgoingPacket> outgoing, CallOptions options);

  void transfer_envelopes();
  /// The first rank whose call differs from rank 0's, or 0. For all_gather and gather.
  [[nodiscard]] int find_mismatched_rank() const;
  [[nodiscard]] const CallIdentity& get_call(int rank) const { return envelopes_[rank].call; }
  /// The head of every rank's packet, if they are all short and equal. Otherwise empty.
  [[nodiscard]] ConstBytes find_common_head() const;
  /// Returns the received packets, in rank order. They refer to this object's memory.
  std::vector<IncomingPacket> transfer_packets();

 private:
  // The largest payload that a shared-memory link carries in one cell.
  static constexpr std::size_t envelope_bytes = 208;

  struct Envelope {
    [[nodiscard]] bool has_short_head() const { return head_bytes <= short_head.size(); }

    CallIdentity call;
    std::uint64_t head_bytes = 0;
    // Both cover all of the sender's packets.
    std::uint32_t has_long_heads = 0;
    std::uint32_t max_segment_count = 0;
    std::array<std::byte, envelope_bytes - 24> short_head{};
  };
  static_assert(sizeof(Envelope) == envelope_bytes);

  [[nodiscard]] std::vector<Envelope> make_envelopes() const;
  [[nodiscard]] std::size_t get_incoming_count() const;
  void transfer_heads(std::vector<IncomingPacket>& packets);
  void transfer_blocks(std::span<const ConstBuffer> inputs, std::span<const Buffer> outputs);

  Group& group_;
  Pattern pattern_;
  CallIdentity call_;
  std::span<const OutgoingPacket> outgoing_;
  CallOptions options_;
  std::vector<Envelope> envelopes_;
  std::vector<std::shared_ptr<std::byte>> long_heads_;
};

}  // namespace unisono::python::objects
