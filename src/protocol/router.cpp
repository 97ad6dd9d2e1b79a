#include "protocol/router.hpp"

#include <algorithm>

namespace unisono {

void Router::open(std::uint64_t context_id, FrameHandler& handler) {
  handlers_.emplace(context_id, &handler);
  const auto early = early_frames_.extract(context_id);
  if (!early) return;
  for (const EarlyFrame& copy : early.mapped()) {
    if (get_frame_kind(copy.frame.header) == FrameKind::notice) --notice_counts_[copy.peer].early;
    deliver_copy(copy, handler);
  }
}

void Router::close(std::uint64_t context_id, ClosedContexts::Entry entry) {
  handlers_.erase(context_id);
  closed_.add(context_id, std::move(entry));
}

Router::FrameHandler* Router::find_handler(std::uint64_t context_id) const {
  const auto found = handlers_.find(context_id);
  return found != handlers_.end() ? found->second : nullptr;
}

bool Router::has_unread_notice(int peer) const {
  const auto found = notice_counts_.find(peer);
  const NoticeCounts counts = found != notice_counts_.end() ? found->second : NoticeCounts();
  return counts.early != 0 ||
         transport_.get_link(peer).get_announced_notice_count() > counts.received;
}

void Router::reply_to_query(int peer, const FrameHeader& header) {
  const RankStatus status = status_provider_(header.context_id);
  post(peer,
       {.context_id = header.context_id,
        .total_size = status.last_sequence,
        .sequence = header.sequence,
        .size = static_cast<std::uint32_t>(status.description.size()),
        .kind = static_cast<std::uint8_t>(FrameKind::status_reply)},
       to_bytes(status.description).data());
}

void Router::handle_closed(int peer, const FrameHeader& header) {
  if (get_frame_kind(header) == FrameKind::leave)
    return closed_.handle_leave(header.context_id, peer);
  if (!needs_reply(header)) return;
  if (const ClosedContexts::Entry* entry = closed_.find_entry(header.context_id)) {
    if (std::ranges::contains(entry->open_peers, peer)) return;  // It was already sent a leave.
    if (const auto& frame = entry->decision_frame) post(peer, frame->header, frame->payload.data());
  }
  post(peer,
       {.context_id = header.context_id, .kind = static_cast<std::uint8_t>(FrameKind::leave)});
}

bool Router::dispatch_frame(int peer, Link& link, const FrameHeader& header) {
  FrameHandler* handler = find_handler(header.context_id);
  const FrameKind kind = get_frame_kind(header);
  if (kind == FrameKind::status_query) {
    if (!link.receive_into(nullptr)) return false;
    reply_to_query(peer, header);
  } else if (handler == nullptr &&
             (kind == FrameKind::status_reply || closed_.contains(header.context_id))) {
    if (!link.receive_into(nullptr)) return false;
    handle_closed(peer, header);
  } else if (!deliver_frame(peer, link, header, handler)) {
    return false;
  }
  if (kind == FrameKind::status_reply) link.excluded_at.reset();
  if (kind == FrameKind::notice) ++notice_counts_[peer].received;
  link.release();
  has_dispatched_ = true;
  return true;
}

// `handler` is null if the context is not open yet.
bool Router::deliver_frame(int peer, Link& link, const FrameHeader& header, FrameHandler* handler) {
  const FrameKind kind = get_frame_kind(header);
  if (handler != nullptr && kind == FrameKind::rendezvous_data) {
    std::byte* destination = handler->get_destination(peer, header);
    if (destination != nullptr && link.get_capabilities().has_mapped_payloads &&
        kernels::exceeds_cache(header.total_size)) {
      kernels::copy(destination, link.peek_payload(), header.size, kernels::StoreHint::streaming);
    } else if (!link.receive_into(destination)) {
      return false;
    }
    link.is_intact() ? handler->handle_frame(peer, header, nullptr)
                     : handler->handle_reclaimed_payload(peer);
    return true;
  }
  if (handler != nullptr && kind == FrameKind::chunk) {
    const auto state = handler->get_receive_state();
    if (state == FrameHandler::ReceiveState::discarding) return link.receive_into(nullptr);
    // Its own group will probably read it within this round, which saves the copy.
    if (state == FrameHandler::ReceiveState::reading && !is_stalled_ && !link.is_disconnected())
      return false;
  }
  const std::byte* payload = link.peek_payload();
  if (payload == nullptr) return false;
  if (handler != nullptr && (kind == FrameKind::chunk || kind == FrameKind::eager)) {
    handler->handle_frame(peer, header, payload);
    if (!link.is_intact()) handler->handle_reclaimed_payload(peer);
    return true;
  }
  // Any other payload is parsed, so it must be checked first.
  EarlyFrame copy{peer, {header, payload}, link.is_intact()};
  if (handler != nullptr) {
    deliver_copy(copy, *handler);
  } else {
    if (kind == FrameKind::notice) ++notice_counts_[peer].early;
    early_frames_[header.context_id].push_back(std::move(copy));
  }
  return true;
}

void Router::deliver_copy(const EarlyFrame& copy, FrameHandler& handler) {
  if (!copy.is_intact) return handler.handle_reclaimed_payload(copy.peer);
  handler.handle_frame(copy.peer, copy.frame.header, copy.frame.payload.data());
}

bool Router::dispatch_frames(int peer, Link& link) {
  // Bounded, so that a peer that sends continuously cannot starve other work.
  for (int count = 0; count < 64; ++count) {
    const FrameHeader* header = link.peek();
    if (header == nullptr || !dispatch_frame(peer, link, *header)) return false;
  }
  return true;
}

void Router::drain() {
  is_stalled_ = true;
  for (auto& [peer, posted] : posted_) posted.is_deferred = false;
  dispatch_links();
}

void Router::dispatch_links() {
  // NOLINTNEXTLINE(modernize-loop-convert): delivering may add links.
  for (std::size_t i = 0; i < transport_.get_linked_peers().size(); ++i) {
    const int peer = transport_.get_linked_peers()[i];
    Link& link = transport_.get_link(peer);
    if (link.may_have_frames()) dispatch_frames(peer, link);
  }
}

bool Router::try_send(Link& link, const FrameHeader& header, const std::byte* payload) {
  if (!link.is_writable(header.size)) return false;
  const auto send = [&](const std::byte* data) {
    link.send(header, data);
    return true;
  };
  return slot_writer_.try_send(
      {link.get_capabilities().requires_slots, &link}, header.size, [&] { return payload; },
      kernels::copy, send);
}

void Router::post(int peer, const FrameHeader& header, const std::byte* payload) {
  posted_[peer].frames.emplace_back(header, payload);
}

void Router::send_posted() {
  for (auto entry = posted_.begin(); entry != posted_.end();) {
    Link& link = transport_.get_link(entry->first);
    auto& [frames, is_deferred] = entry->second;
    while (!frames.empty() && !is_deferred &&
           (link.is_disconnected() ||
            try_send(link, frames.front().header, frames.front().payload.data()))) {
      frames.pop_front();
      has_dispatched_ = true;
    }
    is_deferred = link.excluded_at.has_value();
    entry = frames.empty() ? posted_.erase(entry) : std::next(entry);
  }
}

}  // namespace unisono
