// The wire protocol of PyTorch's TCPStore. A request is a command byte and its arguments. Integers
// are little-endian, and a string or a list has a 64-bit length prefix.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace unisono::torch_protocol {

enum class Command : std::uint8_t {
  validate,
  set,
  compare_set,
  get,
  add,
  check,
  wait,
  count_keys,
  erase,
  append,
  multi_get,
  multi_set,
  cancel_wait,
  ping,
  queue_push,
  queue_pop,
  queue_size,
  list_keys,
  barrier,
};

/// The argument of `validate`, which is the first request of a connection.
inline constexpr std::uint32_t magic_number = 0x3C85F7CE;

/// The reply to `check`, `wait`, `barrier` and `cancel_wait`.
inline constexpr char keys_ready = 0;
inline constexpr char keys_not_ready = 1;

/// A client that was given a world size adds 1 to this key.
inline constexpr std::string_view init_key = "init/";
/// Exists only in Unisono's server: a counter that follows the additions to `init_key`, and that
/// clients can read and decrease. They cannot access `init_key`, since they prepend "/" to keys.
inline constexpr std::string_view rank_count_key = "/unisono/ranks";
/// A client that adds to this key acts as the server: when the last such client disconnects, all
/// keys are removed.
inline constexpr std::string_view owner_key = "/unisono/owner";

struct Request {
  /// Removes one request from the front of `data`; the result points into that buffer. Returns
  /// nullopt if the request is incomplete, and throws if it is malformed.
  static std::optional<Request> decode(std::string_view& data);

  Command command;
  std::vector<std::string_view> keys = {};
  std::vector<std::string_view> values = {};
  std::int64_t number = 0;
};

std::string encode_number(std::int64_t number);
std::string encode_string(std::string_view text);

}  // namespace unisono::torch_protocol
