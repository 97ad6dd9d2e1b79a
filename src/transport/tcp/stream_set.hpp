// The additional connections of a TCP link. A payload is split into equal stripes, one for each of
// the first streams, and its header on the link's own connection gives their number.
//
// Each stream has its own congestion window, socket buffers and TLS state. So several fill a link
// that is long or that limits each connection, and idle cores can process them concurrently: while
// one thread is in a system call, another encrypts.
//
// Each end sends one byte when it has attached a stream, and sends stripes only after it has read
// the peer's. So a stream that fails to connect is never used.
#pragma once

#include <array>

#include "transport/link_factory.hpp"
#include "transport/tcp/send_backlog.hpp"

namespace unisono::tcp {

/// Functions that return an int return 0 or a libuv status.
class StreamSet {
 public:
  /// `on_ready` is called when a stream that blocked can advance, and may call close().
  StreamSet(StreamResources& resources, std::function<void()> on_ready)
      : resources_(resources), on_ready_(std::move(on_ready)) {}

  /// Drops `connection` if `index` is invalid or in use, or the rank has too many streams.
  void attach(int index, std::unique_ptr<os::PolledSocket> connection);
  /// The most stripes that send() accepts.
  [[nodiscard]] int get_ready_count() const;
  [[nodiscard]] bool has_workers() const {
    return resources_.thread_pool != nullptr && resources_.thread_pool->has_workers();
  }

  /// Requires !has_backlog(). Retains no pointer to `payload`.
  int send(ConstBytes payload, int stripe_count);
  int flush();
  [[nodiscard]] bool has_backlog() const;

  /// Continues to receive the current payload, and returns whether it is complete.
  std::expected<bool, int> receive(Bytes payload, int stripe_count);
  [[nodiscard]] bool has_received_part() const;
  /// Proceeds to the next payload.
  void release();

  [[nodiscard]] bool is_peer_unresponsive() const;
  /// Discards the backlog, and sends the end of each stream.
  void finish_sending();
  /// From now on, discards whatever arrives.
  void discard_input();
  void close();

 private:
  struct Stream {
    std::unique_ptr<os::PolledSocket> connection;
    bool is_ready = false;  // The peer's first byte has been read.
    bool awaits_input = false;
    SendBacklog backlog;
    std::size_t received_bytes = 0;  // Of the current stripe.
    int status = 0;                  // Of the last transfer.
  };

  /// Calls `transfer(stream, index)`, which returns a status, for the first `count` streams.
  template <class Transfer>
  int transfer_stripes(int count, bool is_parallel, Transfer transfer);
  void handle_ready(Stream& stream);
  void close_stream(Stream& stream);
  static int read_first_byte(Stream& stream);
  static void update_interest(Stream& stream);

  StreamResources& resources_;
  const std::function<void()> on_ready_;
  std::array<Stream, max_stream_count> streams_;
  bool was_input_idle_ = false;  // The last receive() found no data.
  bool is_discarding_ = false;
};

}  // namespace unisono::tcp
