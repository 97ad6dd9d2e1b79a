#include "store/torch_protocol.hpp"

#include "base/text.hpp"
#include "base/wire.hpp"

namespace unisono::torch_protocol {
namespace {

// The limits of PyTorch's own server.
constexpr std::uint64_t max_key_count = 128 * KiB;
constexpr std::uint64_t max_key_bytes = 8 * KiB;
constexpr std::uint64_t max_value_bytes = 8 * MiB;

/// Once the data has ended, every read returns 0 or an empty string.
class RequestParser {
 public:
  explicit RequestParser(std::string_view data) : remaining_(data) {}

  [[nodiscard]] bool is_truncated() const { return is_truncated_; }
  [[nodiscard]] std::string_view get_remainder() const { return remaining_; }

  template <std::integral T>
  T read_integer() {
    const std::string_view bytes = consume(sizeof(T));
    return is_truncated_ ? T{0} : wire::load<T>(to_bytes(bytes).data());
  }

  void read_entries(Request& request, std::size_t key_count, int values_per_key) {
    for (std::size_t i = 0; i < key_count && !is_truncated_; ++i) {
      request.keys.push_back(consume(read_length(max_key_bytes)));
      for (int value = 0; value < values_per_key; ++value)
        request.values.push_back(consume(read_length(max_value_bytes)));
    }
  }

  std::size_t read_length(std::uint64_t max_length) {
    const auto length = read_integer<std::uint64_t>();
    if (length > max_length) {
      throw_error(ErrorKind::system, "a TCPStore request has a length of {}, but the maximum is {}",
                  length, max_length);
    }
    return static_cast<std::size_t>(length);
  }

 private:
  std::string_view consume(std::size_t size) {
    is_truncated_ |= size > remaining_.size();
    if (is_truncated_) return {};
    const std::string_view front = remaining_.substr(0, size);
    remaining_.remove_prefix(size);
    return front;
  }

  std::string_view remaining_;
  bool is_truncated_ = false;
};

}  // namespace

std::optional<Request> Request::decode(std::string_view& data) {
  RequestParser parser(data);
  Request request{Command{parser.read_integer<std::uint8_t>()}};
  switch (request.command) {
    case Command::validate:
    case Command::ping:
      request.number = parser.read_integer<std::uint32_t>();
      break;
    case Command::count_keys:
    case Command::cancel_wait:
    case Command::list_keys:
      break;
    case Command::get:
    case Command::erase:
    case Command::queue_pop:
    case Command::queue_size:
      parser.read_entries(request, 1, /*values_per_key=*/0);
      break;
    case Command::set:
    case Command::append:
    case Command::queue_push:
      parser.read_entries(request, 1, /*values_per_key=*/1);
      break;
    case Command::compare_set:
      parser.read_entries(request, 1, /*values_per_key=*/2);
      break;
    case Command::add:
    case Command::barrier:
      parser.read_entries(request, 1, /*values_per_key=*/0);
      request.number = parser.read_integer<std::int64_t>();
      break;
    case Command::check:
    case Command::wait:
    case Command::multi_get:
      parser.read_entries(request, parser.read_length(max_key_count), /*values_per_key=*/0);
      break;
    case Command::multi_set:
      parser.read_entries(request, parser.read_length(max_key_count), /*values_per_key=*/1);
      break;
    default:
      throw_error(ErrorKind::system, "a TCPStore request has the unknown command {}",
                  static_cast<int>(request.command));
  }
  if (parser.is_truncated()) return std::nullopt;
  data = parser.get_remainder();
  return request;
}

std::string encode_number(std::int64_t number) {
  return wire::Writer().write_integer(number).take_data();
}

std::string encode_string(std::string_view text) {
  return encode_number(std::ssize(text)).append(text);
}

}  // namespace unisono::torch_protocol
