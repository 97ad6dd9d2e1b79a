#include "objects/exchange.hpp"

#include <algorithm>
#include <cstring>

namespace unisono::python::objects {

Exchange::Exchange(Group& group, Pattern pattern, CallIdentity call,
                   std::span<const OutgoingPacket> outgoing, CallOptions options)
    : group_(group),
      pattern_(pattern),
      call_(call),
      outgoing_(outgoing),
      options_(std::move(options)) {
  options_.format = serialized_format;
}

std::vector<Exchange::Envelope> Exchange::make_envelopes() const {
  Envelope common{.call = call_};
  for (const OutgoingPacket& packet : outgoing_) {
    if (packet.head.size() > common.short_head.size()) common.has_long_heads = 1;
    common.max_segment_count = std::max(common.max_segment_count,
                                        static_cast<std::uint32_t>(packet.large_segments.size()));
  }
  std::vector envelopes(std::max<std::size_t>(outgoing_.size(), 1), common);
  for (std::size_t i = 0; i < outgoing_.size(); ++i) {
    const std::string& head = outgoing_[i].head;
    envelopes[i].head_bytes = head.size();
    if (envelopes[i].has_short_head())
      std::memcpy(envelopes[i].short_head.data(), head.data(), head.size());
  }
  return envelopes;
}

void Exchange::transfer_envelopes() {
  const auto get_bytes = [](std::vector<Envelope>& list) {
    return Buffer(std::as_writable_bytes(std::span(list)));
  };
  std::vector<Envelope> sent = make_envelopes();
  if (pattern_ == Pattern::broadcast) {
    envelopes_ = std::move(sent);
    group_.broadcast(get_bytes(envelopes_), call_.root, options_);
    return;
  }
  envelopes_.resize(pattern_ == Pattern::scatter ? 1 : static_cast<std::size_t>(group_.size()));
  if (pattern_ == Pattern::scatter) {
    group_.scatter(get_bytes(sent), get_bytes(envelopes_), call_.root, options_);
  } else if (pattern_ == Pattern::all_to_all) {
    group_.all_to_all(get_bytes(sent), get_bytes(envelopes_), options_);
  } else {
    // In a gather too, every rank must know how many collectives follow.
    group_.all_gather(get_bytes(sent), get_bytes(envelopes_), options_);
  }
}

int Exchange::find_mismatched_rank() const {
  for (int rank = 1; rank < std::ssize(envelopes_); ++rank) {
    if (get_call(rank) != get_call(0)) return rank;
  }
  return 0;
}

ConstBytes Exchange::find_common_head() const {
  const Envelope& first = envelopes_[0];
  const auto has_same_head = [&](const Envelope& other) {
    return other.head_bytes == first.head_bytes && other.short_head == first.short_head;
  };
  if (!first.has_short_head() || !std::ranges::all_of(envelopes_, has_same_head)) return {};
  return std::span(first.short_head).first(first.head_bytes);
}

std::size_t Exchange::get_incoming_count() const {
  const bool is_root = call_.root == group_.rank();
  const bool only_sends = is_root ? pattern_ == Pattern::broadcast : pattern_ == Pattern::gather;
  return only_sends ? 0 : envelopes_.size();
}

std::vector<IncomingPacket> Exchange::transfer_packets() {
  std::vector<IncomingPacket> packets(get_incoming_count());
  transfer_heads(packets);
  const std::size_t segment_count =
      std::ranges::max(envelopes_, {}, &Envelope::max_segment_count).max_segment_count;
  std::vector<ConstBuffer> inputs;
  std::vector<Buffer> outputs;
  for (std::size_t index = 0; index < segment_count; ++index) {
    inputs.clear();
    outputs.clear();
    for (const OutgoingPacket& packet : outgoing_) {
      const auto& segments = packet.large_segments;
      inputs.emplace_back(index < segments.size() ? segments[index] : ConstBytes());
    }
    for (IncomingPacket& packet : packets) outputs.push_back(packet.allocate_next_segment());
    transfer_blocks(inputs, outputs);
  }
  return packets;
}

void Exchange::transfer_heads(std::vector<IncomingPacket>& packets) {
  if (std::ranges::any_of(envelopes_,
                          [](const Envelope& entry) { return entry.has_long_heads != 0; })) {
    std::vector<ConstBuffer> inputs;
    for (const OutgoingPacket& packet : outgoing_) {
      const bool is_long = packet.head.size() > envelopes_[0].short_head.size();
      inputs.emplace_back(packet.head.data(), is_long ? packet.head.size() : 0);
    }
    std::vector<Buffer> outputs;
    for (const Envelope& envelope : std::span(envelopes_).first(packets.size())) {
      const std::size_t size = envelope.has_short_head() ? 0 : envelope.head_bytes;
      outputs.emplace_back(long_heads_.emplace_back(allocate_block(size)).get(), size);
    }
    transfer_blocks(inputs, outputs);
  }
  for (std::size_t i = 0; i < packets.size(); ++i) {
    const Envelope& envelope = envelopes_[i];
    packets[i].parse_head(
        {envelope.has_short_head() ? envelope.short_head.data() : long_heads_[i].get(),
         envelope.head_bytes});
  }
}

void Exchange::transfer_blocks(std::span<const ConstBuffer> inputs,
                               std::span<const Buffer> outputs) {
  switch (pattern_) {
    case Pattern::broadcast:
      // The root's buffer is only read.
      group_.broadcast(inputs.empty() ? outputs[0]
                                      : Buffer(const_cast<void*>(inputs[0].data), inputs[0].count,
                                               inputs[0].type),
                       call_.root, options_);
      return;
    case Pattern::scatter:
      group_.scatter_v(inputs, outputs[0], call_.root, options_);
      return;
    case Pattern::all_to_all:
      group_.all_to_all_v(inputs, outputs, options_);
      return;
    case Pattern::all_gather:
      group_.all_gather_v(inputs[0], outputs, options_);
      return;
    case Pattern::gather:
      group_.gather_v(inputs[0], outputs, call_.root, options_);
      return;
  }
}

}  // namespace unisono::python::objects
