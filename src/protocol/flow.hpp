// One group's chunks to and from one peer.
//
// A receiver may have to buffer unexpected chunks, so the sender limits them. After
// credit_window_bytes it flags a chunk as a credit request, and then sends at most another window
// until the receiver has consumed that chunk. Credit is sent only on request, and an operation
// waits for it before completing: a frame that reached an exited rank would reset the connection,
// and drop that rank's last frames.
#pragma once

#include <list>

#include "protocol/router.hpp"
#include "protocol/signature.hpp"
#include "transport/buffer_exporter.hpp"

namespace unisono {

class Flow {
 public:
  Flow(Router& router, std::uint64_t context_id, int group_rank, int transport_peer,
       std::size_t credit_window_bytes)
      : rank(group_rank),
        peer(transport_peer),
        link(router.get_transport().get_link(transport_peer)),
        router_(router),
        context_id_(context_id),
        credit_window_bytes_(credit_window_bytes) {}

  // These match the functions of Link, restricted to this group's chunks.
  const FrameHeader* peek() {
    if (!unexpected_chunks_.empty()) return head_ = &unexpected_chunks_.front().header;
    while (const FrameHeader* header = link.peek()) {
      if (header->context_id == context_id_ && get_frame_kind(*header) == FrameKind::chunk)
        return head_ = header;
      if (!router_.dispatch_frame(peer, link, *header)) break;
    }
    return nullptr;
  }

  bool peek_payload(const std::byte*& payload) {
    payload = unexpected_chunks_.empty() ? link.peek_payload()
                                         : unexpected_chunks_.front().payload.data();
    return payload != nullptr || !unexpected_chunks_.empty();
  }

  bool receive_into(std::byte* payload) {
    if (unexpected_chunks_.empty()) return link.receive_into(payload);
    kernels::copy(payload, unexpected_chunks_.front().payload.data(),
                  unexpected_chunks_.front().payload.size());
    return true;
  }

  bool is_intact() { return !unexpected_chunks_.empty() || link.is_intact(); }

  std::byte* get_reusable_payload() {
    return unexpected_chunks_.empty() ? link.get_reusable_payload() : nullptr;
  }

  /// Returns whether flush_sends() must be called before the operation completes.
  bool release() {
    const bool needs_credit = (head_->flags & credit_request_flag) != 0;
    unexpected_chunks_.empty() ? link.release() : unexpected_chunks_.pop_front();
    if (needs_credit) post(FrameKind::credit);
    return needs_credit;
  }

  /// If this returns false, it may have invalidated the results of peek() and peek_payload().
  bool is_writable(std::size_t size) {
    if (!awaits_credit_ || bytes_since_request_ < credit_window_bytes_ * link.window_scale)
      return !has_left && link.is_writable(size);
    link.was_send_blocked = true;
    dispatch_frames();
    return false;
  }

  /// Returns whether flush_sends() must be called before the operation completes.
  bool send(const FrameHeader& header, const std::byte* payload) {
    bytes_since_request_ += header.size + frame_overhead_bytes;
    if (!awaits_credit_ && bytes_since_request_ >= credit_window_bytes_ * link.window_scale) {
      FrameHeader request = header;
      request.flags = credit_request_flag;
      awaits_credit_ = true;
      bytes_since_request_ = 0;
      link.send(request, payload);
    } else {
      link.send(header, payload);
    }
    return awaits_credit_ || !link.get_capabilities().is_synchronous;
  }

  /// Returns whether this process could exit now without the peer losing frames.
  bool flush_sends() {
    if (awaits_credit_) dispatch_frames();
    return is_disconnected() || (!awaits_credit_ && !router_.has_posted(peer) && link.flush());
  }

  bool dispatch_frame() {
    const FrameHeader* header = link.peek();
    return header != nullptr && router_.dispatch_frame(peer, link, *header);
  }
  bool dispatch_frames() { return router_.dispatch_frames(peer, link); }

  void post(FrameKind kind, const FrameHeader& header = {}, const std::byte* payload = nullptr) {
    router_.post(peer, make_header(kind, header), payload);
  }

  bool try_send(FrameKind kind, const FrameHeader& header, const std::byte* payload) {
    return router_.try_send(link, make_header(kind, header), payload);
  }

  /// A running peer answers the query, which ends its exclusion from the link's resources.
  void exclude() {
    if (!link.excluded_at) link.excluded_at = Clock::now();
    post(FrameKind::status_query, {.sequence = exclusion_query});
  }

  void queue_unexpected(const FrameHeader& header, const std::byte* payload) {
    unexpected_chunks_.emplace_back(header, payload);
  }
  void clear_unexpected() { unexpected_chunks_.clear(); }
  void handle_credit() { awaits_credit_ = false; }
  [[nodiscard]] bool is_disconnected() const { return has_left || link.is_disconnected(); }

  /// Whether the peer is disconnected, after dispatching all of its remaining frames.
  bool is_exhausted() {
    while (link.is_disconnected() && dispatch_frames()) {
    }
    return is_disconnected();
  }

  const int rank;
  const int peer;
  Link& link;
  bool has_left = false;
  std::optional<CallHistory> final_history;  // What the peer reported when it left.
  bool was_sent_leave = false;
  bool has_confirmed_leave = false;
  bool has_pending_flush = false;            // It is in Step::unflushed_flows_.
  std::uint64_t last_probed_sequence = 0;    // The last call in which the peer was probed.
  std::uint64_t last_received_sequence = 0;  // The last call in which it sent a chunk.
  ExportHandle export_handle;                // The peer's last export,
  FrameHeader export_call;                   // and the call that it was for.

  /// The cost of buffering a frame beyond its payload, so that empty frames are limited too.
  static constexpr std::size_t frame_overhead_bytes = 128;

 private:
  [[nodiscard]] FrameHeader make_header(FrameKind kind, FrameHeader header) const {
    header.context_id = context_id_;
    header.kind = static_cast<std::uint8_t>(kind);
    return header;
  }

  Router& router_;
  std::uint64_t context_id_;
  std::size_t credit_window_bytes_;
  std::list<OwnedFrame> unexpected_chunks_;
  const FrameHeader* head_ = nullptr;  // The last result of peek().
  std::size_t bytes_since_request_ = 0;
  bool awaits_credit_ = false;
};

}  // namespace unisono
