// Validates the arguments of a send, a receive or a probe, and stores them in its Message.
#pragma once

#include "protocol/operation.hpp"

namespace unisono {

enum class ProbeMode : std::uint8_t { blocking, immediate };

/// The other end of a message.
struct Address {
  int rank;
  int tag;
};

/// Call after setting message.signature.kind.
void set_address(Message& message, Address address, int group_size);

void set_payload(Message& message, const ConstBuffer& buffer);
void set_payload(Message& message, std::span<const ConstBuffer> parts);
void set_payload(Message& message, const Allocator& allocate);
void set_payload(Message& message, ProbeMode mode);

}  // namespace unisono
