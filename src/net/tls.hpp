// TLS 1.3 with a pre-shared key and an ephemeral key exchange, as a filter on a socket.
#pragma once

#include <string>
#include <vector>

#include "os/socket.hpp"

struct ssl_st;

namespace unisono::tcp {

/// Like os::describe_error(), and also explains the status of a record that TLS has rejected.
std::string describe_stream_error(int status);

/// Errors are libuv codes. Any violation of TLS, in either direction, is os::get_protocol_error().
class Tls final : public os::Socket::Filter {
 public:
  enum class Role : std::uint8_t { client, server };
  enum class Progress : std::uint8_t { pending, established };

  /// Bounds the ciphertext that is buffered in each direction, to within one record.
  static constexpr std::size_t max_batch_bytes = 128 * KiB;
  /// RFC 8446 limits an AES-GCM key to 2^24.5 records, which a fast link sends in minutes.
  static constexpr std::uint64_t default_records_per_key = 1 << 22;

  Tls(Role role, std::string key, std::uint64_t records_per_key = default_records_per_key);
  Tls(const Tls&) = delete;
  Tls& operator=(const Tls&) = delete;
  ~Tls() override;

  /// Reads nothing past the handshake. The server completes first, and confirms that with one byte,
  /// so a client that completes has been accepted.
  std::expected<Progress, int> advance_handshake(const os::Socket& socket);

  /// While ciphertext is queued, the last plaintext byte is reported as unsent. The caller then
  /// waits until the socket is writable and passes that byte again, as it would without a filter.
  os::IoResult send(const os::Socket& socket, ConstBytes head, ConstBytes tail) override;
  /// After a call that fills `buffer`, more data may be available although the socket has none.
  os::IoResult receive(const os::Socket& socket, Bytes buffer) override;

 private:
  struct Callbacks;

  /// Encrypts a prefix of `head` followed by `tail`, and removes it. Returns its size, or 0.
  std::size_t write_record(ConstBytes& head, ConstBytes& tail);
  /// Returns whether the queue is now empty.
  std::expected<bool, int> flush_output(const os::Socket& socket);
  /// Returns the number of bytes that `input_` now has.
  std::size_t fill_input(const os::Socket& socket);
  /// Call it after OpenSSL has reported a failure, which may only mean that it needs more input.
  void check_failure(const os::Socket& socket);

  const Role role_;
  const std::string key_;
  const std::uint64_t records_per_key_;
  ssl_st* ssl_ = nullptr;
  const os::Socket* handshake_socket_ = nullptr;  // Set within advance_handshake().
  int receive_error_ = 0;

  std::vector<std::byte> input_;
  ConstBytes unread_input_;
  bool was_input_full_ = false;

  std::vector<std::byte> output_;
  std::size_t sent_bytes_ = 0;
  bool is_last_byte_withheld_ = false;
  std::uint64_t record_count_ = 0;
};

}  // namespace unisono::tcp
