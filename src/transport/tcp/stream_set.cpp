#include "transport/tcp/stream_set.hpp"

#include <algorithm>
#include <numeric>

namespace unisono::tcp {
namespace {

template <class Byte>
std::span<Byte> get_stripe(std::span<Byte> payload, std::size_t index, int stripe_count) {
  const std::size_t stripe_bytes =
      round_up(divide_up(payload.size(), static_cast<std::size_t>(stripe_count)), 64);
  return slice(payload, index * stripe_bytes, stripe_bytes);
}

}  // namespace

void StreamSet::attach(int index, std::unique_ptr<os::PolledSocket> connection) {
  if (index < 0 || index >= max_stream_count || streams_[index].is_ready) return;
  Stream& stream = streams_[index];
  close_stream(stream);  // Its dialer has abandoned it.
  if (resources_.available_count == 0 || connection->get_socket().send(to_bytes("!")) != 1U) return;
  --resources_.available_count;
  stream.connection = std::move(connection);
  stream.connection->set_ready_callback([this, &stream] { handle_ready(stream); });
  update_interest(stream);
}

int StreamSet::get_ready_count() const {
  return static_cast<int>(std::ranges::find(streams_, false, &Stream::is_ready) - streams_.begin());
}

template <class Transfer>
int StreamSet::transfer_stripes(int count, bool is_parallel, Transfer transfer) {
  const auto streams = std::span(streams_).first(static_cast<std::size_t>(count));
  // The pool divides a range of bytes. A stream belongs to the part that has its unit's first byte.
  constexpr std::size_t unit = MiB;
  const auto transfer_part = [&](std::size_t offset, std::size_t size) {
    for (std::size_t index = divide_up(offset, unit); index * unit < offset + size; ++index)
      streams[index].status = transfer(streams[index], index);
  };
  if (is_parallel && has_workers()) {
    resources_.thread_pool->parallel_for(streams.size() * unit, transfer_part);
  } else {
    transfer_part(0, streams.size() * unit);
  }
  for (Stream& stream : streams) {
    if (stream.status != 0) return stream.status;
    if (stream.connection) update_interest(stream);
  }
  return 0;
}

int StreamSet::send(ConstBytes payload, int stripe_count) {
  return transfer_stripes(stripe_count, true, [&](Stream& stream, std::size_t index) {
    return stream.backlog.send(stream.connection->get_socket(),
                               get_stripe(payload, index, stripe_count));
  });
}

// A backlog means that the network or the peer is the bottleneck, so one thread is enough.
int StreamSet::flush() {
  return transfer_stripes(get_ready_count(), false, [](Stream& stream, std::size_t /*index*/) {
    return stream.backlog.flush(stream.connection->get_socket());
  });
}

bool StreamSet::has_backlog() const {
  return std::ranges::any_of(streams_,
                             [](const Stream& stream) { return !stream.backlog.empty(); });
}

std::expected<bool, int> StreamSet::receive(Bytes payload, int stripe_count) {
  const auto count_received_bytes = [this] {
    return std::transform_reduce(streams_.begin(), streams_.end(), std::size_t{0}, std::plus(),
                                 std::mem_fn(&Stream::received_bytes));
  };
  const std::size_t previous_bytes = count_received_bytes();
  if (previous_bytes == payload.size()) return true;
  const auto receive_stripe = [&](Stream& stream, std::size_t index) {
    const Bytes remainder = get_stripe(payload, index, stripe_count).subspan(stream.received_bytes);
    if (remainder.empty()) return 0;
    if (!stream.connection) return os::get_protocol_error();
    if (const int status = read_first_byte(stream); status != 0 || !stream.is_ready) return status;
    // After a short read, TLS may have an error that the socket does not signal.
    for (Bytes part = remainder; !part.empty();) {
      const os::IoResult count = stream.connection->get_socket().receive(part);
      if (!count) return count.error();
      stream.awaits_input |= *count == 0;
      if (*count == 0) break;
      stream.received_bytes += *count;
      part = part.subspan(*count);
    }
    return 0;
  };
  // Polling empty sockets would only keep the workers spinning.
  if (const int status = transfer_stripes(stripe_count, !was_input_idle_, receive_stripe))
    return std::unexpected(status);
  const std::size_t received_bytes = count_received_bytes();
  was_input_idle_ = received_bytes == previous_bytes;
  return received_bytes == payload.size();
}

bool StreamSet::has_received_part() const {
  return std::ranges::any_of(streams_, std::identity(), &Stream::received_bytes);
}

void StreamSet::release() {
  for (Stream& stream : streams_) stream.received_bytes = 0;
}

int StreamSet::read_first_byte(Stream& stream) {
  if (stream.is_ready) return 0;
  std::byte first_byte{};
  const os::IoResult count = stream.connection->get_socket().receive({&first_byte, 1});
  stream.is_ready = count == 1U;
  return count ? 0 : count.error();
}

// Interest in input lasts for one event, so that later stripes do not wake the poller continuously.
void StreamSet::handle_ready(Stream& stream) {
  if (read_first_byte(stream) != 0) return close_stream(stream);
  stream.awaits_input = false;
  if (is_discarding_) {
    std::array<std::byte, 64 * KiB> block{};
    stream.awaits_input = stream.connection->get_socket().receive(block).has_value();
  }
  update_interest(stream);
  on_ready_();
}

void StreamSet::update_interest(Stream& stream) {
  stream.connection->set_interest(
      os::make_interest(stream.awaits_input || !stream.is_ready, !stream.backlog.empty()));
}

bool StreamSet::is_peer_unresponsive() const {
  return std::ranges::any_of(streams_, [](const Stream& stream) {
    return stream.is_ready && stream.connection->get_socket().is_peer_unresponsive();
  });
}

void StreamSet::finish_sending() {
  for (Stream& stream : streams_) {
    stream.backlog.clear();
    if (stream.connection) stream.connection->get_socket().finish_sending();
  }
}

void StreamSet::discard_input() {
  is_discarding_ = true;
  for (Stream& stream : streams_) {
    stream.awaits_input = true;
    if (stream.connection) update_interest(stream);
  }
}

// It keeps `received_bytes`, since a complete payload remains readable.
void StreamSet::close_stream(Stream& stream) {
  if (stream.connection) ++resources_.available_count;
  stream.connection.reset();
  stream.is_ready = false;
  stream.backlog.clear();
}

void StreamSet::close() {
  for (Stream& stream : streams_) close_stream(stream);
}

}  // namespace unisono::tcp
