// The semantics of store requests, independent of storage and transport.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "unisono/store.hpp"

namespace unisono {

struct StoreRequest {
  // The values are written to files and sockets: append, never reorder.
  enum class Opcode : std::uint8_t {
    get,
    count,
    set,
    add,
    append,
    compare_set,
    erase,
    list_keys,
    contains,
    queue_push,
    queue_pop,
    queue_size,
  };

  Opcode opcode;
  std::string_view key = {};  // For count and list_keys, the key prefix.
  std::string_view value = {};
  std::string_view expected = {};
  /// The amount for add, or the timeout in milliseconds for a blocking request.
  std::int64_t number = 0;

  static constexpr std::size_t max_encoded_bytes =
      KeyValueStore::max_key_bytes + 2 * KeyValueStore::max_value_bytes + 64;

  [[nodiscard]] bool is_write() const {
    return (opcode >= Opcode::set && opcode <= Opcode::erase) || opcode == Opcode::queue_push ||
           opcode == Opcode::queue_pop;
  }
  /// Whether a store repeats the request until it has a reply, or its timeout expires.
  [[nodiscard]] bool is_blocking() const {
    return opcode == Opcode::get || opcode == Opcode::contains || opcode == Opcode::queue_pop;
  }
  /// Throws if the key or a value exceeds its maximum size.
  void check_sizes() const;
  /// The encoding has a length prefix.
  [[nodiscard]] std::string encode() const;
  /// Removes one request from the front of `data`; the result points into that buffer. Returns
  /// nullopt if the request is incomplete, and throws if it is malformed.
  static std::optional<StoreRequest> decode(std::string_view& data);
};

using Opcode = StoreRequest::Opcode;
using StoreReply = std::optional<std::string>;

class KeyValueMap {
 public:
  static constexpr std::size_t max_bytes = std::size_t{1} << 30;

  /// Never blocks. If it throws, the map is unchanged.
  StoreReply apply(const StoreRequest& request);

 private:
  void put_entry(std::string_view key, std::string value);
  void set_used_bytes(std::size_t total_bytes);
  [[nodiscard]] std::string encode_keys(std::string_view prefix) const;
  StoreReply pop_from_queue(std::string_view key);

  std::map<std::string, std::string, std::less<>> entries_;
  std::map<std::string, std::deque<std::string>, std::less<>> queues_;  // None is empty.
  std::size_t used_bytes_ = 0;
};

}  // namespace unisono
