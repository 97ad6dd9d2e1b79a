#include "p2p/tag_matcher.hpp"

#include <algorithm>
#include <climits>

namespace unisono {
namespace {

bool is_small_receive(const Message& message) {
  return message.is_small && message.signature.kind != CallKind::send;
}

template <class Map>
auto find_first(Map& map, const typename Map::key_type& key) {
  const auto found = map.lower_bound(key);
  return found != map.end() && found->first == key ? found : map.end();
}

}  // namespace

TagMatcher::PeerQueues& TagMatcher::get_peer(int rank) {
  PeerQueues& found = peers_[rank];
  if (found.flow == nullptr) found.flow = &group_.get_flow(rank);
  return found;
}

void TagMatcher::start(Message& message) {
  message.pending_index = pending_.size();
  pending_.push_back(&message);
  if (is_small_receive(message)) ++small_receive_count_;
  if (!group_.run_staging(message, &Staging::before)) return;
  if (message.signature.kind == CallKind::send) return start_send(message);
  message.signature.kind == CallKind::receive ? start_receive(message) : start_probe(message);
}

void TagMatcher::start_receive(Message& receive) {
  const auto oldest = find_unexpected(receive);
  if (oldest == unexpected_.end()) return add_posted(posted_, receive);
  arrival_order_.erase(oldest->second.arrival);
  start_transfer(receive, unexpected_.extract(oldest).mapped());
}

void TagMatcher::start_probe(Message& probe) {
  int live_peer_count = 0;
  const Flow* lost = probe.is_immediate ? read_sources(probe.rank, live_peer_count) : nullptr;
  if (group_.get_failure() != nullptr) return;
  if (const auto oldest = find_unexpected(probe); oldest != unexpected_.end())
    return complete_probe(probe, oldest->second.rank, oldest->second.header);
  // An earlier probe may have reported a message of which only some fragments have arrived.
  for (const auto& [rank, peer] : peers_) {
    if (!peer.fragment_buffer.empty() && can_probe_early(probe.rank == any_source) &&
        (probe.rank == any_source || probe.rank == rank) &&
        (probe.tag == any_tag || probe.tag == peer.fragment_header.root_or_tag))
      return complete_probe(probe, rank, peer.fragment_header);
  }
  if (!probe.is_immediate) return add_posted(probes_, probe);
  // Otherwise a caller that polls for a message from the lost rank would never stop.
  if (lost != nullptr) return group_.revoke_for_loss(*lost);
  probe.rank = -1;
  complete_message(probe);
}

// Returns the oldest unexpected message that `receive` matches.
TagMatcher::UnexpectedMap::iterator TagMatcher::find_unexpected(const Message& receive) {
  if (receive.tag == any_tag) {
    const auto oldest = std::ranges::find_if(arrival_order_, [&](const Key& key) {
      return receive.rank == any_source || key.second == receive.rank;
    });
    return oldest == arrival_order_.end() ? unexpected_.end() : find_first(unexpected_, *oldest);
  }
  if (receive.rank != any_source) return find_first(unexpected_, {receive.tag, receive.rank});
  auto oldest = unexpected_.end();
  for (auto entry = unexpected_.lower_bound({receive.tag, INT_MIN});
       entry != unexpected_.end() && entry->first.first == receive.tag;
       entry = unexpected_.upper_bound(entry->first)) {
    if (oldest == unexpected_.end() || entry->second.order < oldest->second.order) oldest = entry;
  }
  return oldest;
}

void TagMatcher::add_posted(PostedMap& posted, Message& receive) {
  if (spare_node_) {
    spare_node_.key() = {receive.tag, receive.rank};
    spare_node_.mapped() = {++last_order_, &receive};
    posted.insert(std::move(spare_node_));
  } else {
    posted.emplace(Key{receive.tag, receive.rank}, PostedReceive{++last_order_, &receive});
  }
  if (receive.rank == any_source) {
    ++wildcard_count_;
  } else if (receive.rank != group_.rank()) {
    ++get_peer(receive.rank).unmatched_count;
  }
}

// Removes the oldest entry that matches a message with `tag` from `rank`. Null if there is none.
Message* TagMatcher::take_posted(PostedMap& posted, int tag, int rank) {
  if (posted.empty()) return nullptr;
  auto oldest = find_first(posted, {tag, rank});
  const auto compare_with = [&](const Key& key) {
    const auto entry = find_first(posted, key);
    if (entry == posted.end()) return;
    if (oldest == posted.end() || entry->second.order < oldest->second.order) oldest = entry;
  };
  if (wildcard_count_ != 0) compare_with({tag, any_source});
  if (posted.begin()->first.first == any_tag) {  // It is the lowest int.
    compare_with({any_tag, rank});
    compare_with({any_tag, any_source});
  }
  if (oldest == posted.end()) return nullptr;
  if (oldest->first.second == any_source) {
    --wildcard_count_;
  } else if (rank != group_.rank()) {
    --get_peer(rank).unmatched_count;
  }
  spare_node_ = posted.extract(oldest);
  return spare_node_.mapped().receive;
}

void TagMatcher::handle_incoming(IncomingMessage incoming) {
  const int tag = incoming.header.root_or_tag;
  if (Message* receive = take_posted(posted_, tag, incoming.rank))
    return start_transfer(*receive, incoming);

  const bool is_rts = get_frame_kind(incoming.header) == FrameKind::rts;
  if (is_rts && is_closing_)
    return group_.get_flow(incoming.rank).post(FrameKind::rendezvous_reject);
  // A blocking send to this rank is buffered, since only this thread could post its receive.
  if (!is_rts && incoming.owned_payload.empty() &&
      (incoming.local_send == nullptr || !incoming.local_send->self)) {
    incoming.owned_payload.assign(incoming.payload, incoming.payload + incoming.header.total_size);
    incoming.payload = incoming.owned_payload.data();
    if (incoming.local_send != nullptr)
      complete_message(*std::exchange(incoming.local_send, nullptr));
  }
  complete_probes(incoming.rank, incoming.header);
  const Key key{tag, incoming.rank};
  incoming.order = ++last_order_;
  incoming.arrival = arrival_order_.insert(arrival_order_.end(), key);
  unexpected_.emplace(key, std::move(incoming));
}

// Returns whether any probe matched the message.
bool TagMatcher::complete_probes(int rank, const FrameHeader& header) {
  const std::size_t probe_count = probes_.size();
  while (Message* probe = take_posted(probes_, header.root_or_tag, rank))
    complete_probe(*probe, rank, header);
  return probes_.size() != probe_count;
}

void TagMatcher::complete_probe(Message& probe, int rank, const FrameHeader& header) {
  probe.rank = rank;
  probe.tag = header.root_or_tag;
  probe.other_bytes = header.total_size;
  complete_message(probe);
}

// Whether a probe may report a message before it is in `unexpected_`. No posted receive may take
// it, and no other sender's message may overtake it, since a receive from any source may follow.
bool TagMatcher::can_probe_early(bool has_any_source) const {
  return posted_.empty() && (!has_any_source || group_.size() == 2);
}

// Returns whether it dispatched a frame. An eager message that completes a probe stays in the link,
// from where the following receive takes it without an intermediate copy.
bool TagMatcher::dispatch_next(Flow& flow) {
  if (probes_.empty() || !can_probe_early(wildcard_count_ != 0)) return flow.dispatch_frame();
  const FrameHeader* header = flow.link.peek();
  if (header == nullptr) return false;
  const bool starts_message = header->context_id == group_.get_membership().id &&
                              get_frame_kind(*header) == FrameKind::eager &&
                              !get_peer(flow.rank).has_partial_message();
  return !(starts_message && complete_probes(flow.rank, *header)) && flow.dispatch_frame();
}

// Dispatches the frames of the ranks that `source` matches. Returns the flow of one that was lost,
// and so may not have sent all its messages, or null. A rank that closed the group has sent them.
Flow* TagMatcher::read_sources(int source, int& live_peer_count) {
  Flow* lost = nullptr;
  const int end = source == any_source ? group_.size() : source + 1;
  for (int rank = std::max(source, 0); rank < end; ++rank) {
    if (rank == group_.rank()) continue;
    Flow& flow = group_.get_flow(rank);
    for (int count = 0; count < max_frames_per_poll && dispatch_next(flow);) ++count;
    if (!flow.is_exhausted()) {
      ++live_peer_count;
    } else if (lost == nullptr && !flow.has_left && flow.link.was_connected()) {
      lost = &flow;
    }
  }
  return lost;
}

void TagMatcher::check_any_source() {
  int live_peer_count = 0;
  const Flow* lost = read_sources(any_source, live_peer_count);
  if (wildcard_count_ == 0) return;
  if (lost != nullptr) return group_.revoke_for_loss(*lost);
  // Until it blocks on the receive, this rank may still send the message itself.
  const auto is_blocked = [](const auto& posted) {
    return posted.first.second == any_source &&
           posted.second.receive->is_awaited.load(std::memory_order_relaxed);
  };
  if (live_peer_count == 0 && group_.size() > 1 &&
      (std::ranges::any_of(posted_, is_blocked) || std::ranges::any_of(probes_, is_blocked))) {
    group_.revoke({ErrorKind::peer_lost, -1, "all other ranks closed the group or exited"});
  }
}

void TagMatcher::stop_receiving(const Failure& reason) {
  is_closing_ = true;
  for (PostedMap* map : {&posted_, &probes_}) {
    for (const auto& [key, posted] : *map) complete_message(*posted.receive, &reason);
    map->clear();
  }
  wildcard_count_ = 0;
  for (auto& [rank, peer] : peers_) peer.unmatched_count = 0;
  for (const auto& [key, incoming] : unexpected_) {
    if (incoming.local_send != nullptr) complete_message(*incoming.local_send, &reason);
    if (get_frame_kind(incoming.header) == FrameKind::rts)
      group_.get_flow(incoming.rank).post(FrameKind::rendezvous_reject);
  }
  unexpected_.clear();
  arrival_order_.clear();
}

void TagMatcher::fail_all() {
  while (!pending_.empty()) complete_message(*pending_.back(), group_.get_failure());
  peers_.clear();
  posted_.clear();
  probes_.clear();
  unexpected_.clear();
  arrival_order_.clear();
  wildcard_count_ = 0;
}

void TagMatcher::complete_message(Message& message, const Failure* failure) {
  pending_.back()->pending_index = message.pending_index;
  pending_[message.pending_index] = pending_.back();
  pending_.pop_back();
  if (is_small_receive(message)) --small_receive_count_;
  group_.complete_operation(message, failure);
}

}  // namespace unisono
