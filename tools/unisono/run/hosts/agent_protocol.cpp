#include "run/hosts/agent_protocol.hpp"

#include "base/text.hpp"
#include "base/wire.hpp"

namespace unisono::cli {
namespace {

void write_strings(wire::Writer& writer, const std::vector<std::string>& strings) {
  writer.write_integer(static_cast<std::uint32_t>(strings.size()));
  for (const std::string& text : strings) writer.write_string(text);
}

std::vector<std::string> read_strings(wire::Reader& reader) {
  std::vector<std::string> strings;
  for (auto count = reader.read_integer<std::uint32_t>(); count > 0; --count)
    strings.emplace_back(reader.read_string());
  return strings;
}

}  // namespace

std::string get_agent_version() {
  return format_text("{} (wire version {})", UNISONO_VERSION, wire::version);
}

std::string AgentMessage::encode() const {
  return wire::Writer().write_integer(std::to_underlying(kind)).write_string(payload).take_data();
}

std::optional<AgentMessage> AgentMessage::take_from(std::string& buffer) {
  constexpr std::size_t header_bytes = 5;
  if (buffer.size() < header_bytes) return std::nullopt;
  wire::Reader reader(buffer);
  const MessageKind kind{reader.read_integer<std::uint8_t>()};
  if (kind > MessageKind::error)
    throw_error(ErrorKind::system, "another program has written to the launcher's stream");
  const std::size_t payload_bytes = reader.read_integer<std::uint32_t>();
  if (buffer.size() - header_bytes < payload_bytes) return std::nullopt;
  AgentMessage message{kind, buffer.substr(header_bytes, payload_bytes)};
  buffer.erase(0, header_bytes + payload_bytes);
  return message;
}

std::string AgentRequest::encode() const {
  wire::Writer writer;
  write_strings(writer, arguments);
  write_strings(writer, directories);
  for (const bool flag : {is_terminal[0], is_terminal[1], is_terminal[2], is_remote})
    writer.write_integer<std::uint8_t>(flag ? 1 : 0);
  for (const std::int32_t number : {node_index, node_count, rank_count})
    writer.write_integer(number);
  for (const auto& [name, value] : variables) writer.write_string(name).write_string(value);
  return writer.take_data();
}

AgentRequest AgentRequest::decode(std::string_view data) {
  wire::Reader reader(data);
  AgentRequest request;
  request.arguments = read_strings(reader);
  request.directories = read_strings(reader);
  for (bool& flag : request.is_terminal) flag = reader.read_integer<std::uint8_t>() != 0;
  request.is_remote = reader.read_integer<std::uint8_t>() != 0;
  for (int* number : {&request.node_index, &request.node_count, &request.rank_count})
    *number = reader.read_integer<std::int32_t>();
  while (!reader.empty()) {
    std::string name(reader.read_string());
    request.variables.emplace(std::move(name), reader.read_string());
  }
  return request;
}

std::string encode_job_result(const JobResult& result) {
  wire::Writer writer;
  writer.write_integer<std::int32_t>(result.status).write_string(result.message);
  return writer.write_integer<std::uint8_t>(result.is_agreed ? 1 : 0).take_data();
}

JobResult decode_job_result(std::string_view data) {
  wire::Reader reader(data);
  return {reader.read_integer<std::int32_t>(), std::string(reader.read_string()),
          reader.read_integer<std::uint8_t>() != 0};
}

}  // namespace unisono::cli
