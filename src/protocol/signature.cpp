#include "protocol/signature.hpp"

#include <bit>

#include "base/wire.hpp"

#include "base/text.hpp"

namespace unisono {

std::string Signature::describe(std::uint64_t sequence) const {
  std::string text = format_text("{} #{}", get_call_name(kind), sequence);
  const bool has_no_buffers = is_collective(kind) && get_descriptor(kind).input == Shape::none;
  if (has_no_buffers || kind == CallKind::agree) return text;
  if (format == split_format) return text + " (of split)";
  if (format == serialized_format) {
    text += " (objects";
  } else if (extent_kind == Extent::count) {
    text += format_text(" ({} x {}", extent, name_of(type));
  } else if (extent_kind == Extent::hash) {
    text += format_text(" ({}, uneven sizes with checksum {:08x}", name_of(type), extent >> 12);
  } else if (extent != 0) {
    text += format_text(" ({} x {} between these two", extent / size_of(type), name_of(type));
  } else {
    text += format_text(" ({}", name_of(type));
  }
  if (format > split_format) text += format_text(", element format {:05x}", format);
  if (is_reduction(kind)) text += format_text(", {}", name_of(op));
  if (quantized) text += ", quantized";
  if (root >= 0) text += format_text(", root {}", root);
  return text + ")";
}

void CallHistory::add(const Signature& signature, std::uint64_t sequence) {
  FrameHeader header;
  signature.write_to(header);
  const auto root = static_cast<std::uint64_t>(header.root_or_tag);
  hash = wire::mix(wire::mix(hash, sequence ^ std::rotl(header.total_size, 20)),
                   root << 16 | header.type_bits);
  last_sequence = sequence;
  last_call = signature;
}

std::string CallHistory::encode(const std::optional<CallHistory>& history) {
  if (!history) return {};
  FrameHeader header;
  history->last_call.write_to(header);
  wire::Writer writer;
  writer.write_integer(history->hash).write_integer(history->last_sequence);
  return writer.write_integer(header.total_size)
      .write_integer(header.root_or_tag)
      .write_integer(header.type_bits)
      .take_data();
}

std::optional<CallHistory> CallHistory::decode(std::string_view data) {
  if (data.empty()) return std::nullopt;
  wire::Reader reader(data);
  return CallHistory{reader.read_integer<std::uint64_t>(), reader.read_integer<std::uint64_t>(),
                     Signature::read_from({.total_size = reader.read_integer<std::uint64_t>(),
                                           .root_or_tag = reader.read_integer<std::int32_t>(),
                                           .type_bits = reader.read_integer<std::uint16_t>()})};
}

}  // namespace unisono
