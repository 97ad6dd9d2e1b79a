// Converts between Python objects and packets. Requires the GIL.
#pragma once

#include <list>

#include "arrays/element_type.hpp"
#include "objects/packet.hpp"

namespace unisono::python::objects {

/// Owns or pins the memory that the packets that it returns refer to.
class Serializer {
 public:
  /// `operation` names the call in errors.
  explicit Serializer(std::string_view operation) : operation_(operation) {}

  OutgoingPacket serialize(nb::handle object);

 private:
  std::optional<OutgoingPacket> try_serialize_array(nb::handle object);
  OutgoingPacket serialize_with_pickle(nb::handle object);
  ConstBytes pin_buffer(nb::handle object);
  [[nodiscard]] OutgoingPacket make_packet(Encoding encoding,
                                           std::span<const ConstBytes> segments) const;

  std::string_view operation_;
  std::list<arrays::BufferView> views_;
};

nb::object deserialize(const IncomingPacket& packet);

}  // namespace unisono::python::objects
