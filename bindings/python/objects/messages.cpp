// An object is one message, so wildcards, probes and concurrent threads need nothing special.
#include <nanobind/stl/optional.h>

#include <algorithm>

#include "arrays/call.hpp"
#include "objects/operations.hpp"
#include "objects/serialization.hpp"

namespace unisono::python::objects {
namespace {

using arrays::PyCall;
using arrays::Wildcard;
using nb::handle;

/// The memory of a message. As a Staging, it lives until an asynchronous operation completes.
class MessageBlock final : public Staging {
 public:
  void before() override {}
  void after() override {}

  std::byte* allocate(std::size_t size) {
    memory_ = allocate_block(size);
    size_ = size;
    return memory_.get();
  }
  Allocator get_allocator() {
    return [this](std::size_t size) { return allocate(size); };
  }

  /// Returns the copy of the concatenated `parts`.
  ConstBuffer assign(std::span<const ConstBuffer> parts) {
    std::size_t size = 0;
    for (const ConstBuffer& part : parts) size += part.count;
    std::byte* end = allocate(size);
    for (const ConstBuffer& part : parts)
      end = std::copy_n(static_cast<const std::byte*>(part.data), part.count, end);
    return {memory_.get(), size};
  }

  [[nodiscard]] nb::object load_object() const {
    IncomingPacket packet;
    packet.parse_message(memory_, size_);
    return deserialize(packet);
  }

 private:
  std::shared_ptr<std::byte> memory_;
  std::size_t size_ = 0;
};

nb::object send_object(PyGroup& self, handle object, int destination, int tag, bool async,
                       Seconds timeout) {
  PyCall call("send_object", async, timeout);
  Serializer serializer("send_object");
  const OutgoingPacket packet = serializer.serialize(object);
  std::vector<ConstBuffer> parts = packet.get_message_parts();
  return call.run([&] {
    if (async) {  // The caller may modify the object as soon as this returns.
      const auto block = std::make_shared<MessageBlock>();
      parts = {block->assign(parts)};
      call.options.staging = block;
    }
    return self->send_serialized(parts, destination, tag, call.options);
  });
}

nb::object receive_object(PyGroup& self, Wildcard source, Wildcard tag, bool async,
                          Seconds timeout) {
  PyCall call("receive_object", async, timeout);
  const auto receive_into = [&](MessageBlock& block) {
    const GilRelease gil_release;
    return self->receive_serialized(block.get_allocator(), source.value_or(any_source),
                                    tag.value_or(any_tag), call.options);
  };
  if (!async) {
    MessageBlock block;
    receive_into(block);
    return block.load_object();
  }
  const auto block = std::make_shared<MessageBlock>();
  call.options.staging = block;
  return nb::cast(
      arrays::PyWork(receive_into(*block), {}, [block] { return block->load_object(); }));
}

nb::object send_receive_object(PyGroup& self, handle object, int destination, Wildcard source,
                               int send_tag, Wildcard receive_tag, Seconds timeout) {
  const PyCall call("send_receive_object", false, timeout);
  Serializer serializer("send_receive_object");
  const OutgoingPacket packet =
      destination == no_rank ? OutgoingPacket() : serializer.serialize(object);
  MessageBlock block;
  {
    const GilRelease gil_release;
    self->send_receive_serialized(packet.get_message_parts(), destination, block.get_allocator(),
                                  source.value_or(any_source), send_tag,
                                  receive_tag.value_or(any_tag), call.options);
  }
  return source == no_rank ? nb::none() : block.load_object();
}

}  // namespace

void bind_messages(nb::class_<PyGroup>& group) {
  const auto object = nb::arg("obj").none();
  const auto source = nb::arg("source") = nb::none();
  const auto async = nb::arg("async_op") = false;
  const auto timeout = nb::arg("timeout") = nb::none();
  group
      .def("send_object", send_object, object, nb::arg("destination"), nb::arg("tag") = 0,
           nb::kw_only(), async, timeout)
      .def("receive_object", receive_object, source, nb::arg("tag").none() = 0, nb::kw_only(),
           async, timeout)
      .def("send_receive_object", send_receive_object, object, nb::arg("destination"), source,
           nb::arg("send_tag") = 0, nb::arg("receive_tag").none() = 0, nb::kw_only(), timeout);
}

}  // namespace unisono::python::objects
