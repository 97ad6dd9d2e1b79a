// The frame kinds and their header fields. `context_id` identifies the group in all of them.
#pragma once

#include "transport/link.hpp"

namespace unisono {

// The values are part of the wire format: append, never reorder.
enum class FrameKind : std::uint8_t {
  chunk,   // Part of a collective's data. Has `sequence` and the Signature.
  credit,  // The chunk with credit_request_flag has been consumed.
  probe,   // The sender has long been blocked in this call. Has `sequence` and the Signature.
  revoke,  // A Failure: `type_bits` is its kind, `root_or_tag` its rank, the payload its reason.
  leave,   // The sender has closed the group. The payload is its CallHistory, unless it failed.

  // Point to point. `root_or_tag` is the tag, `total_size` the size, `sequence` the message id.
  // `type_bits` is serialized_format or 0.
  eager,              // A small message, or the next fragment of one.
  rts,                // Request to send: announces a large message.
  cts,                // Clear to send: a matching receive is posted.
  rendezvous_reject,  // The receiver is closing.
  rendezvous_data,    // Part of the oldest incomplete message that has had its cts.
  eager_credit,       // `total_size` bytes of eager messages have been received.

  status_query,   // Requests a status_reply, which echoes `sequence`.
  status_reply,   // A Router::RankStatus, in `total_size` and the payload.
  ballot,         // See Agreement. `sequence` numbers the vote, `type_bits` is the MessageType.
  buffer_export,  // See ZeroCopyCall. Has `sequence` and the Signature.
  notice,         // See Agreement. The sender may decide vote `sequence` without the receiver.
};

// Values of `sequence` in a status_query that only checks for a reply.
inline constexpr std::uint32_t exclusion_query = UINT32_MAX;
inline constexpr std::uint32_t leave_query = UINT32_MAX - 1;

inline constexpr std::uint8_t credit_request_flag = 1;  // Of a chunk.
inline constexpr std::uint8_t reply_request_flag = 1;   // Of a ballot.

inline FrameKind get_frame_kind(const FrameHeader& header) {
  return static_cast<FrameKind>(header.kind);
}

/// Whether the sender waits for this rank, and so must be told if the group is closed here.
inline bool needs_reply(const FrameHeader& header) {
  const FrameKind kind = get_frame_kind(header);
  return kind == FrameKind::probe || kind == FrameKind::rts ||
         (kind == FrameKind::ballot && (header.flags & reply_request_flag) != 0);
}

/// A frame with its own copy of the payload.
struct OwnedFrame {
  OwnedFrame(const FrameHeader& frame_header, const std::byte* bytes)
      : header(frame_header), payload(bytes, bytes + frame_header.size) {}

  FrameHeader header;
  std::vector<std::byte> payload;
};

}  // namespace unisono
