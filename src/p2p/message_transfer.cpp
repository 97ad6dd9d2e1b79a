// The part of TagMatcher that moves payloads: the eager and rendezvous protocols.
#include <cstring>

#include "base/text.hpp"
#include "p2p/tag_matcher.hpp"

namespace unisono {
namespace {

constexpr std::size_t max_eager_bytes = 64 * KiB;
constexpr std::size_t eager_window_bytes = 512 * KiB;

// In shared memory, the receiver copies one fragment of an eager message while the sender copies
// the next.
constexpr std::size_t eager_fragment_bytes = 32 * KiB;

std::size_t get_eager_cost(std::size_t size) { return size + Flow::frame_overhead_bytes; }

FrameHeader make_message_header(const Message& send) {
  return {.total_size = send.get_size(),
          .root_or_tag = send.tag,
          .type_bits = static_cast<std::uint16_t>(send.signature.format)};
}

std::string_view describe_format(std::uint32_t format) {
  return format == serialized_format ? "a serialized object" : "an array";
}

}  // namespace

void TagMatcher::start_send(Message& send) {
  const bool is_local = send.rank == group_.rank();
  // Only the rendezvous protocol transfers separate parts.
  if (!send.later_parts.empty() && (is_local || send.get_size() <= max_eager_bytes))
    send.copy_input();
  if (is_local) {
    return handle_incoming({.rank = send.rank,
                            .header = make_message_header(send),
                            .payload = send.data.data(),
                            .local_send = &send});
  }
  PeerQueues& peer = get_peer(send.rank);
  if (!peer.queued.empty() || peer.flow->has_left || !try_start_send(peer, send))
    peer.queued.push_back(&send);
}

// The fragments of a message are consecutive among the peer's eager frames.
void TagMatcher::handle_fragment(PeerQueues& peer, const FrameHeader& header,
                                 const std::byte* payload) {
  const int rank = peer.flow->rank;
  if (header.total_size > max_eager_bytes || header.size == 0) return;
  std::vector<std::byte>& buffer = peer.fragment_buffer;
  if (!peer.has_partial_message()) {
    peer.fragment_header = header;
    Message* receive = take_posted(posted_, header.root_or_tag, rank);
    if (receive != nullptr && !set_destination(*receive, rank, header)) return;
    peer.fragment_receive = receive;
  }
  if (Message* receive = peer.fragment_receive) {
    const Bytes rest = receive->data.subspan(receive->transferred_bytes);
    if (header.size > rest.size()) return;
    kernels::copy(rest.data(), payload, header.size);
    receive->transferred_bytes += header.size;
    if (header.size != rest.size() || !peer.flow->link.is_intact()) return;
    return_credit(peer, receive->data.size());
    return complete_message(*std::exchange(peer.fragment_receive, nullptr));
  }
  buffer.reserve(header.total_size);
  buffer.insert(buffer.end(), payload, payload + header.size);
  if (buffer.size() != header.total_size || !peer.flow->link.is_intact()) return;
  const std::byte* data = buffer.data();
  handle_incoming({.rank = rank,
                   .header = header,
                   .payload = data,
                   .owned_payload = std::exchange(buffer, {})});
}

// Binds `receive` to a message from `rank`. False on an error, which revokes the group.
bool TagMatcher::set_destination(Message& receive, int rank, const FrameHeader& header) {
  receive.rank = rank;
  receive.tag = header.root_or_tag;
  const std::size_t size = header.total_size;
  const std::size_t capacity = receive.data.size();
  const auto revoke_for_mismatch = [&](std::string_view sent, std::string_view expected) {
    group_.revoke({ErrorKind::mismatch, receive.rank,
                   format_text("{} sent {} with tag {}, but {} expected {}",
                               group_.describe_rank(receive.rank), sent, receive.tag,
                               group_.describe_rank(group_.rank()), expected)});
    return false;
  };
  if (header.type_bits != receive.signature.format) {
    return revoke_for_mismatch(describe_format(header.type_bits),
                               describe_format(receive.signature.format));
  }
  if (receive.allocate) {
    try {
      receive.data = {receive.allocate(size), size};
    } catch (...) {
      group_.revoke_for_exception(std::current_exception());
      return false;
    }
  } else if (receive.allows_shorter_message ? size > capacity : size != capacity) {
    return revoke_for_mismatch(
        format_text("{} bytes", size),
        format_text("{}{}", receive.allows_shorter_message ? "at most " : "", capacity));
  }
  receive.data = receive.data.first(size);
  return true;
}

void TagMatcher::start_transfer(Message& receive, const IncomingMessage& incoming) {
  const std::size_t size = incoming.header.total_size;
  if (!set_destination(receive, incoming.rank, incoming.header)) return;
  if (get_frame_kind(incoming.header) == FrameKind::rts) {
    PeerQueues& peer = get_peer(incoming.rank);
    // The sender is blocked until this rank has polled.
    if (std::exchange(receive.is_small, false)) --small_receive_count_;
    peer.accepted.push_back(&receive);
    return peer.flow->post(FrameKind::cts, {.sequence = incoming.header.sequence});
  }
  if (incoming.local_send == nullptr) {
    kernels::copy(receive.data.data(), incoming.payload, size);
    // If the sender has reclaimed the payload, the router detects that next and revokes the group.
    const bool is_in_link = size > max_inline_bytes && incoming.owned_payload.empty();
    if (is_in_link && !group_.get_flow(incoming.rank).link.is_intact()) return;
  } else if (size != 0) {
    std::memmove(receive.data.data(), incoming.payload, size);
  }
  complete_message(receive);
  if (incoming.local_send != nullptr) complete_message(*incoming.local_send);
  if (incoming.rank != group_.rank()) return_credit(get_peer(incoming.rank), size);
}

void TagMatcher::return_credit(PeerQueues& peer, std::size_t message_bytes) {
  peer.credit_owed += get_eager_cost(message_bytes);
  if (peer.credit_owed >= eager_window_bytes / 2) {
    peer.flow->post(FrameKind::eager_credit, {.total_size = std::exchange(peer.credit_owed, 0)});
  }
}

std::byte* TagMatcher::get_destination(const Flow& flow, const FrameHeader& header) {
  const auto& accepted = get_peer(flow.rank).accepted;
  if (accepted.empty()) return nullptr;
  const Bytes remainder = accepted.front()->data.subspan(accepted.front()->transferred_bytes);
  return header.size <= remainder.size() ? remainder.data() : nullptr;
}

void TagMatcher::handle_frame(Flow& flow, const FrameHeader& header, const std::byte* payload) {
  PeerQueues& peer = get_peer(flow.rank);
  switch (get_frame_kind(header)) {
    case FrameKind::eager:
      if (header.total_size != header.size) return handle_fragment(peer, header, payload);
      [[fallthrough]];
    case FrameKind::rts:
      return handle_incoming({.rank = flow.rank, .header = header, .payload = payload});
    case FrameKind::cts:
      if (const auto send = peer.awaiting_cts.extract(header.sequence))
        peer.streaming.push_back(send.mapped());
      return;
    case FrameKind::rendezvous_reject:
      return group_.revoke(
          {ErrorKind::peer_lost, flow.rank,
           group_.describe_rank(flow.rank) + " closed the group without receiving a message"});
    case FrameKind::eager_credit:
      peer.credit_used -= header.total_size;
      return;
    case FrameKind::rendezvous_data: {
      if (peer.accepted.empty()) return;
      Message& receive = *peer.accepted.front();
      receive.transferred_bytes += header.size;
      if (receive.transferred_bytes != receive.data.size()) return;
      peer.accepted.pop_front();
      return complete_message(receive);
    }
    default:
      return;
  }
}

bool TagMatcher::poll() {
  bool progressed = false;
  if (wildcard_count_ != 0) check_any_source();
  for (auto& [rank, peer] : peers_) {
    progressed |= poll_sends(peer);
    if (!peer.needs_input()) continue;
    if (peer.is_exchanging() && try_swap_chunks(peer)) {
      progressed = true;
      continue;
    }
    // One frame at a time, since the next may match a receive that is about to be posted.
    for (int count = 0;
         count < max_frames_per_poll && peer.needs_input() && dispatch_next(*peer.flow); ++count) {
      // Alternate reading and sending, or the peer would idle with nothing to read.
      if (!peer.streaming.empty() && !peer.accepted.empty()) break;
    }
    if (peer.needs_input() && peer.flow->is_exhausted()) group_.revoke_for_loss(*peer.flow);
  }
  return progressed;
}

bool TagMatcher::poll_sends(PeerQueues& peer) {
  bool progressed = false;
  while (!peer.queued.empty() && !peer.flow->has_left &&
         try_start_send(peer, *peer.queued.front())) {
    peer.queued.pop_front();
    progressed = true;
  }
  if (!peer.streaming.empty()) {
    const Message& send = *peer.streaming.front();
    const Bytes chunk = get_next_chunk(send);
    // In an exchange, running further ahead would use pooled slots instead of the pair slots.
    const bool is_ahead =
        peer.is_exchanging() &&
        send.transferred_bytes > peer.accepted.front()->transferred_bytes + chunk.size();
    progressed |= !is_ahead && try_send_chunk(peer, chunk.data());
  }
  if (!peer.flushing.empty() && peer.flow->link.flush()) {
    for (Message* send : peer.flushing) complete_message(*send);
    peer.flushing.clear();
    progressed = true;
  }
  return progressed;
}

Bytes TagMatcher::get_next_chunk(const Message& send) const {
  return slice(send.data, send.transferred_bytes - send.part_offset,
               group_.get_membership().get_chunk_size(send.data.size()));
}

// `payload` has the contents of the next chunk.
bool TagMatcher::try_send_chunk(PeerQueues& peer, const std::byte* payload) {
  Message& send = *peer.streaming.front();
  const FrameHeader header{.total_size = send.get_size(),
                           .size = static_cast<std::uint32_t>(get_next_chunk(send).size())};
  if (!peer.flow->try_send(FrameKind::rendezvous_data, header, payload)) return false;
  send.transferred_bytes += header.size;
  if (send.transferred_bytes == header.total_size) {
    peer.flushing.push_back(&send);
    peer.streaming.pop_front();
  } else if (send.transferred_bytes == send.part_offset + send.data.size()) {
    send.part_offset = send.transferred_bytes;
    send.data = send.later_parts.back();
    send.later_parts.pop_back();
    send.other_bytes = header.total_size - send.data.size();
  }
  return true;
}

// The loop that reads a chunk from a pair slot also refills the slot, which is then sent back.
bool TagMatcher::try_swap_chunks(PeerQueues& peer) {
  Link& link = peer.flow->link;
  const Bytes chunk = get_next_chunk(*peer.streaming.front());
  const FrameHeader* header = link.peek();
  if (header == nullptr || header->context_id != group_.get_membership().id ||
      get_frame_kind(*header) != FrameKind::rendezvous_data || header->size != chunk.size())
    return false;
  std::byte* slot = link.get_reusable_payload();
  std::byte* destination = get_destination(*peer.flow, *header);
  if (slot == nullptr || destination == nullptr) return false;
  using enum kernels::StoreHint;
  kernels::copy_by_vectors(destination, slot, chunk.size(),
                           kernels::exceeds_cache(header->total_size) ? streaming : cached,
                           {slot, chunk.data()});
  handle_frame(*peer.flow, *header, nullptr);
  link.release();
  try_send_chunk(peer, slot);
  return true;
}

bool TagMatcher::try_start_send(PeerQueues& peer, Message& send) {
  const std::size_t size = send.get_size();
  const auto has_credit = [&] {
    return peer.credit_used + get_eager_cost(size) <= eager_window_bytes;
  };
  if (size <= max_eager_bytes && !has_credit()) peer.flow->dispatch_frames();  // For eager_credit.
  if (size <= max_eager_bytes && has_credit()) return try_send_eagerly(peer, send);
  FrameHeader header = make_message_header(send);
  header.sequence = peer.next_rts_id;
  if (!peer.flow->try_send(FrameKind::rts, header, nullptr)) return false;
  peer.awaiting_cts.emplace(peer.next_rts_id++, &send);
  return true;
}

// If this returns false, the send keeps its credit and its turn, and resumes at the next fragment.
bool TagMatcher::try_send_eagerly(PeerQueues& peer, Message& send) {
  const LinkCapabilities& link = peer.flow->link.get_capabilities();
  const std::size_t size = send.data.size();
  const std::size_t fragment_bytes =
      link.has_mapped_payloads && size > eager_fragment_bytes
          ? round_up(divide_up(size, divide_up(size, eager_fragment_bytes)), 256)
          : size;
  FrameHeader header = make_message_header(send);
  do {
    const Bytes fragment = slice(send.data, send.transferred_bytes, fragment_bytes);
    header.size = static_cast<std::uint32_t>(fragment.size());
    if (!peer.flow->try_send(FrameKind::eager, header, fragment.data())) return false;
    send.transferred_bytes += fragment.size();
  } while (send.transferred_bytes != size);
  peer.credit_used += get_eager_cost(size);
  link.is_synchronous ? complete_message(send) : peer.flushing.push_back(&send);
  return true;
}

}  // namespace unisono
