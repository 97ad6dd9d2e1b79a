#include "api/message_call.hpp"

#include "api/call.hpp"

namespace unisono {

void set_address(Message& message, Address address, int group_size) {
  const CallKind kind = message.signature.kind;
  if (kind == CallKind::send) {
    check_rank(kind, "destination", address.rank, group_size);
    if (address.tag == any_tag)
      throw_invalid_argument(kind, "invalid tag {}: it is the value of any_tag", any_tag);
  } else if (address.rank != any_source) {
    check_rank(kind, "source", address.rank, group_size);
  }
  message.rank = address.rank;
  message.tag = address.tag;
}

void set_payload(Message& message, const ConstBuffer& buffer) {
  message.data = to_writable(get_checked_bytes(message.signature.kind, "buffer", buffer));
}

void set_payload(Message& message, std::span<const ConstBuffer> parts) {
  message.signature.format = serialized_format;
  for (const ConstBuffer& part : std::views::reverse(parts)) {
    const Bytes bytes = to_writable(get_checked_bytes(message.signature.kind, "part", part));
    if (bytes.empty()) continue;
    if (!message.data.empty()) message.later_parts.push_back(message.data);
    message.other_bytes += std::exchange(message.data, bytes).size();
  }
}

void set_payload(Message& message, const Allocator& allocate) {
  if (!allocate) throw_invalid_argument(message.signature.kind, "`allocate` is null");
  message.signature.format = serialized_format;
  message.allocate = allocate;
}

void set_payload(Message& message, ProbeMode mode) {
  message.is_immediate = mode == ProbeMode::immediate;
}

}  // namespace unisono
