#include "store/key_value_map.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "base/wire.hpp"

namespace unisono {
namespace {

std::size_t get_entry_bytes(std::string_view key, std::string_view value) {
  return key.size() + value.size() + 128;
}

void check_size(std::string_view noun, std::size_t size, std::size_t max_size) {
  if (size <= max_size) return;
  throw_error(ErrorKind::invalid_argument, "a store {} of {} bytes is over the limit of {}", noun,
              size, max_size);
}

}  // namespace

void StoreRequest::check_sizes() const {
  check_size("key", key.size(), KeyValueStore::max_key_bytes);
  check_size("value", std::max(value.size(), expected.size()), KeyValueStore::max_value_bytes);
}

std::string StoreRequest::encode() const {
  wire::Writer body;
  body.write_integer(static_cast<std::uint8_t>(opcode))
      .write_string(key)
      .write_string(value)
      .write_string(expected)
      .write_integer(number);
  return wire::Writer().write_string(body.take_data()).take_data();
}

std::optional<StoreRequest> StoreRequest::decode(std::string_view& data) {
  if (data.size() < 4) return std::nullopt;
  const std::size_t size = wire::Reader(data).read_integer<std::uint32_t>();
  if (size > max_encoded_bytes) throw_error(ErrorKind::system, "a store request is too long");
  if (data.size() - 4 < size) return std::nullopt;
  wire::Reader reader(data.substr(4, size));
  const auto opcode = reader.read_integer<std::uint8_t>();
  if (opcode > static_cast<std::uint8_t>(Opcode::queue_size))
    throw_error(ErrorKind::system, "a store request has an unknown opcode");
  StoreRequest request{static_cast<Opcode>(opcode)};
  request.key = reader.read_string();
  request.value = reader.read_string();
  request.expected = reader.read_string();
  request.number = reader.read_integer<std::int64_t>();
  request.check_sizes();
  data.remove_prefix(4 + size);
  return request;
}

StoreReply KeyValueMap::apply(const StoreRequest& request) {
  const auto found = entries_.find(request.key);
  const bool exists = found != entries_.end();
  const std::string_view current = exists ? std::string_view(found->second) : std::string_view();
  switch (request.opcode) {
    case Opcode::get:
      return exists ? StoreReply(current) : std::nullopt;
    case Opcode::count:
      return std::to_string(std::ranges::count_if(
          entries_, [&](const auto& entry) { return entry.first.starts_with(request.key); }));
    case Opcode::set:
      put_entry(request.key, std::string(request.value));
      return std::nullopt;
    case Opcode::append:
      put_entry(request.key, std::string(current).append(request.value));
      return std::nullopt;
    case Opcode::add: {
      const auto previous = exists ? parse_integer(current) : 0;
      if (!previous) {
        throw_error(ErrorKind::invalid_argument, "cannot add to '{}': it holds no number",
                    request.key);
      }
      auto sum = std::to_string(static_cast<std::int64_t>(
          static_cast<std::uint64_t>(*previous) + static_cast<std::uint64_t>(request.number)));
      put_entry(request.key, sum);
      return sum;
    }
    case Opcode::compare_set:
      if (current != request.expected) return exists ? StoreReply(current) : std::nullopt;
      put_entry(request.key, std::string(request.value));
      return std::string(request.value);
    case Opcode::erase:
      if (!exists) return std::nullopt;
      used_bytes_ -= get_entry_bytes(request.key, current);
      entries_.erase(found);
      return "";
    case Opcode::list_keys:
      return encode_keys(request.key);
    case Opcode::contains:
      return exists || queues_.contains(request.key) ? StoreReply("") : std::nullopt;
    case Opcode::queue_push:
      set_used_bytes(used_bytes_ + get_entry_bytes(request.key, request.value));
      queues_[std::string(request.key)].emplace_back(request.value);
      return std::nullopt;
    case Opcode::queue_pop:
      return pop_from_queue(request.key);
    case Opcode::queue_size: {
      const auto queue = queues_.find(request.key);
      return std::to_string(queue != queues_.end() ? queue->second.size() : 0);
    }
  }
  return std::nullopt;
}

// Returns the keys that start with `prefix`, without it, as consecutive wire strings.
std::string KeyValueMap::encode_keys(std::string_view prefix) const {
  wire::Writer writer;
  for (auto entry = entries_.lower_bound(prefix);
       entry != entries_.end() && entry->first.starts_with(prefix); ++entry)
    writer.write_string(std::string_view(entry->first).substr(prefix.size()));
  std::string keys = writer.take_data();
  check_size("key list", keys.size(), KeyValueStore::max_value_bytes);
  return keys;
}

StoreReply KeyValueMap::pop_from_queue(std::string_view key) {
  const auto queue = queues_.find(key);
  if (queue == queues_.end()) return std::nullopt;
  std::string value = std::move(queue->second.front());
  queue->second.pop_front();
  if (queue->second.empty()) queues_.erase(queue);
  used_bytes_ -= get_entry_bytes(key, value);
  return value;
}

void KeyValueMap::put_entry(std::string_view key, std::string value) {
  check_size("value", value.size(), KeyValueStore::max_value_bytes);
  const auto found = entries_.find(key);
  set_used_bytes(used_bytes_ + get_entry_bytes(key, value) -
                 (found != entries_.end() ? get_entry_bytes(key, found->second) : 0));
  entries_.insert_or_assign(std::string(key), std::move(value));
}

void KeyValueMap::set_used_bytes(std::size_t total_bytes) {
  if (total_bytes > max_bytes) {
    throw_error(ErrorKind::invalid_argument, "the store is full: it holds at most {} bytes",
                max_bytes);
  }
  used_bytes_ = total_bytes;
}

}  // namespace unisono
