#include "transport/tcp/tcp_link.hpp"

#include <bit>

#include "base/wire.hpp"
#include "kernels/copy.hpp"

namespace unisono::tcp {
namespace {

// One system call reads a whole small frame. This much of a large frame is copied twice.
constexpr std::size_t read_ahead_bytes = 16 * KiB;
// An exit ends both connections at once, but one of the packets may need retransmitting.
constexpr Millis control_end_timeout{1000};

// The wire format of a header is its object representation.
constexpr std::size_t header_bytes = 32;
static_assert(sizeof(FrameHeader) == header_bytes && std::endian::native == std::endian::little);
// On the wire, the high bits of `size` have the frame's number of stripes, and the number of
// streams that its sender requests.
constexpr int stripe_count_shift = 24;
constexpr int stream_count_shift = 28;
constexpr std::size_t min_striped_bytes = 64 * KiB;

// The offer is the listener's port. The sockets of all transports' links use the resulting routes.
class TcpLinkFactory final : public LinkFactory {
 public:
  std::string create_offer(const ConnectionPlan& plan) override {
    resources_ = plan.streams;
    return wire::Writer().write_integer(plan.listener.get_port()).take_data();
  }
  std::string read_offers(ConnectionPlan& plan, const Blobs& offers) override {
    const HostAddresses& local = plan.peers[plan.rank].addresses;
    for (std::size_t rank = 0; auto& peer : plan.peers) {
      const auto port = wire::Reader(offers[rank++]).read_integer<std::uint16_t>();
      peer.routes = find_routes(local, peer.addresses, port);
      peer.should_race =
          peer.routes.race_count > 1 || find_routes(peer.addresses, local, 0).race_count > 1;
    }
    return {};
  }
  bool can_connect(int /*peer*/) const override { return true; }
  bool sends_frames_on_socket() const override { return true; }
  LinkPointer create_link(int /*peer*/) override { return std::make_unique<TcpLink>(resources_); }
  std::string get_name() const override { return "tcp"; }

 private:
  std::shared_ptr<StreamResources> resources_;
};

}  // namespace

std::unique_ptr<LinkFactory> create_link_factory() { return std::make_unique<TcpLinkFactory>(); }

TcpLink::TcpLink(std::shared_ptr<StreamResources> resources)
    : SocketLink(LinkCapabilities{}),
      resources_(std::move(resources)),
      streams_(*resources_, [this] { handle_ready(); }),
      tuner_(resources_->fixed_count.value_or(1)) {}

void TcpLink::attach(std::unique_ptr<os::PolledSocket> connection) {
  SocketLink::attach(std::move(connection));
  // More connections gain nothing over loopback, unless they spread the encryption.
  is_tuned_ = !resources_->fixed_count &&
              (connection_->get_socket().has_filter() || !os::is_loopback(peer_host_));
  update_state();
}

int TcpLink::get_requested_stream_count() const {
  const int count = std::max(tuner_.get_stream_count(), remote_stream_count_);
  return connection_ && count > 1 ? count : 0;
}

void TcpLink::attach_stream(int index, std::unique_ptr<os::PolledSocket> connection) {
  if (connection_ && write_error_ == 0) streams_.attach(index, std::move(connection));
}

void TcpLink::attach_control(std::unique_ptr<os::PolledSocket> connection) {
  if (control_ || detector_.has_ended()) return connection->get_socket().reset_on_close();
  control_ = std::move(connection);
  control_->set_ready_callback([this] { poll_control(); });
  poll_control();
}

void TcpLink::poll_control() {
  if (!control_ || is_shutting_down_) return;
  const Instant now = Clock::now();
  const auto offset = std::chrono::floor<Millis>(
      std::chrono::system_clock::now().time_since_epoch() - now.time_since_epoch());
  if (offset - response_timeout > std::exchange(clock_offset_, offset)) detector_.expire_lease();
  detector_.poll(control_->get_socket(), now);
  if (detector_.has_ended()) {
    control_->get_socket().reset_on_close();
    control_.reset();
  } else {
    control_->set_interest(os::Interest::read);
  }
  update_state();
}

void TcpLink::update_state() {
  was_connected_ = was_attached() && detector_.was_connected();
  has_exited_ = detector_.get_state() == ExitDetector::State::exited;
  if (is_disconnected()) return;
  if (const int status = os::get_protocol_error();
      end_status_ == status || detector_.get_read_status() == status)
    return disconnect(describe_failure(status));
  if (detector_.has_ended() && !detector_.was_connected())
    return disconnect("closed the connection");
  if (end_status_ == 0) return;
  if (has_exited_) return disconnect("exited");
  if (!os::is_closed_by_peer(end_status_)) return disconnect(describe_failure(end_status_));
  if (!control_ || Clock::now() >= end_deadline_)
    disconnect("is no longer reachable: it may have exited, or have timed out on this link");
}

void TcpLink::handle_end_of_data(int status) {
  if (is_shutting_down_) return disconnect("was disconnected by this rank");
  connection_.reset();
  streams_.close();
  end_status_ = write_error_ != 0 && status != os::get_protocol_error() ? write_error_ : status;
  end_deadline_ = deadline_after(control_end_timeout);
  poll_control();
  update_state();
}

void TcpLink::announce_notice() {
  detector_.queue_notice();
  poll_control();
}

void TcpLink::process_timers(Instant now) {
  if (detector_.is_ping_due(now)) poll_control();
  update_state();
  if (!connection_) return;
  if (!connection_->get_socket().is_peer_unresponsive() && !streams_.is_peer_unresponsive()) return;
  connection_->get_socket().reset_on_close();
  disconnect("is no longer reachable: its host has stopped answering");
}

// The control connection stays open until shut_down(), since closing it would look like an exit.
void TcpLink::disconnect(std::string reason) {
  SocketLink::disconnect(std::move(reason));
  streams_.close();
  if (is_shutting_down_) control_.reset();
}

bool TcpLink::is_writable(std::size_t /*size*/) {
  if (!was_connected_ || !connection_) return false;
  if (flush()) return true;
  was_send_blocked = true;
  return false;
}

int TcpLink::select_stripe_count(std::size_t size) {
  const int ready_count = std::max(streams_.get_ready_count(), 1);
  if (is_tuned_) {
    const bool can_encrypt_in_parallel =
        connection_->get_socket().has_filter() && streams_.has_workers();
    tuner_.record_frame({.size = size,
                         .time = Clock::now(),
                         .was_blocked = std::exchange(was_send_blocked, false),
                         .has_idle_cores = can_encrypt_in_parallel,
                         .ready_count = ready_count});
  }
  const int count = std::min(tuner_.get_stream_count(), ready_count);
  window_scale = static_cast<std::size_t>(count);
  return count > 1 ? count : 0;
}

void TcpLink::send(const FrameHeader& header, const std::byte* payload) {
  if (!connection_) return;
  FrameHeader wire_header = header;
  int stripe_count = 0;
  // Only a large frame requests streams: the peer must read it, so it has not exited.
  if (header.size >= min_striped_bytes) {
    stripe_count = select_stripe_count(header.size);
    wire_header.size |= static_cast<std::uint32_t>(stripe_count) << stripe_count_shift |
                        static_cast<std::uint32_t>(tuner_.get_stream_count()) << stream_count_shift;
  }
  const ConstBytes data(payload, header.size);
  int status = backlog_.send(connection_->get_socket(), std::as_bytes(std::span(&wire_header, 1)),
                             stripe_count == 0 ? data : ConstBytes());
  if (status == 0 && stripe_count != 0) status = streams_.send(data, stripe_count);
  if (status != 0) return stop_writing(status);
  has_unsent_data_ = !backlog_.empty() || (stripe_count != 0 && streams_.has_backlog());
  if (!backlog_.empty()) update_interest();
}

bool TcpLink::flush() {
  if (!has_unsent_data_ || !connection_) return true;
  int status = backlog_.flush(connection_->get_socket());
  if (status == 0) status = streams_.flush();
  if (status != 0) stop_writing(status);
  has_unsent_data_ = !backlog_.empty() || streams_.has_backlog();
  update_interest();
  if (is_shutting_down_ && !has_unsent_data_) finish_sending();
  return !has_unsent_data_;
}

// Received frames stay readable, but no frame may be sent after the one that was lost.
void TcpLink::stop_writing(int status) {
  if (write_error_ == 0) write_error_ = status;
  finish_sending();
}

void TcpLink::finish_sending() {
  backlog_.clear();
  connection_->get_socket().finish_sending();
  streams_.finish_sending();
}

// While stripes are awaited, the headers of later frames would wake the poller continuously.
void TcpLink::update_interest() {
  connection_->set_interest(
      os::make_interest(!awaits_stripes_ || is_shutting_down_, !backlog_.empty()));
}

const FrameHeader* TcpLink::peek() {
  if (has_header_) return &header_;
  if (!fill_buffer(header_bytes, read_ahead_bytes)) return nullptr;
  std::memcpy(&header_, buffer_.data() + begin_, header_bytes);
  const auto stream_count = static_cast<int>(header_.size >> stream_count_shift);
  stripe_count_ = static_cast<int>(header_.size >> stripe_count_shift & 0xf);
  header_.size &= (1U << stripe_count_shift) - 1;
  if (header_.size > max_payload_bytes || stream_count > max_stream_count ||
      stripe_count_ > stream_count) {
    begin_ = end_;
    disconnect("sent a malformed frame");
    return nullptr;
  }
  remote_stream_count_ = std::max(remote_stream_count_, stream_count);
  begin_ += header_bytes;
  has_header_ = true;
  return &header_;
}

const std::byte* TcpLink::peek_payload() {
  if (stripe_count_ != 0) {
    if (!are_stripes_staged_ && streams_.has_received_part()) return nullptr;
    are_stripes_staged_ = true;
    return receive_stripes(nullptr) ? staged_payload_.data() : nullptr;
  }
  if (consumed_bytes_ != 0 || !fill_buffer(header_.size, header_bytes)) return nullptr;
  return buffer_.data() + begin_;
}

bool TcpLink::receive_into(std::byte* payload) {
  if (stripe_count_ != 0) {
    if (!receive_stripes(are_stripes_staged_ ? nullptr : payload)) return false;
    if (are_stripes_staged_ && payload != nullptr)
      kernels::copy(payload, staged_payload_.data(), header_.size);
    return true;
  }
  while (consumed_bytes_ < header_.size) {
    const std::size_t remaining_bytes = header_.size - consumed_bytes_;
    std::byte* destination = payload != nullptr ? payload + consumed_bytes_ : nullptr;
    std::size_t byte_count = std::min(remaining_bytes, get_buffered_bytes());
    if (byte_count != 0) {
      if (destination != nullptr) kernels::copy(destination, buffer_.data() + begin_, byte_count);
      begin_ += byte_count;
    } else {
      byte_count = read_socket(destination != nullptr ? Bytes(destination, remaining_bytes)
                                                      : slice(Bytes(buffer_), 0, remaining_bytes));
      if (byte_count == 0) return false;
    }
    consumed_bytes_ += byte_count;
  }
  return true;
}

// A null `destination` means `staged_payload_`.
bool TcpLink::receive_stripes(std::byte* destination) {
  if (destination == nullptr) {
    staged_payload_.resize(max_payload_bytes);
    destination = staged_payload_.data();
  }
  const auto is_complete = streams_.receive({destination, header_.size}, stripe_count_);
  if (!is_complete && connection_) handle_end_of_data(is_complete.error());
  awaits_stripes_ = is_complete == false;
  if (is_complete == true && connection_) update_interest();
  return is_complete == true;
}

void TcpLink::release() {
  if (std::exchange(stripe_count_, 0) != 0) {
    streams_.release();
    are_stripes_staged_ = false;
  } else {
    begin_ += header_.size - consumed_bytes_;
  }
  consumed_bytes_ = 0;
  has_header_ = false;
}

bool TcpLink::fill_buffer(std::size_t min_bytes, std::size_t extra_bytes) {
  if (get_buffered_bytes() >= min_bytes) return true;
  if (begin_ != 0) {
    std::memmove(buffer_.data(), buffer_.data() + begin_, get_buffered_bytes());
    end_ -= begin_;
    begin_ = 0;
  }
  if (buffer_.size() < min_bytes + extra_bytes) buffer_.resize(min_bytes + extra_bytes);
  end_ += read_socket({buffer_.data() + end_, min_bytes + extra_bytes - end_});
  return end_ >= min_bytes;
}

std::size_t TcpLink::read_socket(Bytes destination) {
  const os::IoResult received = connection_ ? connection_->get_socket().receive(destination) : 0U;
  if (received.value_or(0) != 0) return *received;
  is_readable_ = false;
  if (!received) handle_end_of_data(received.error());
  return 0;
}

void TcpLink::handle_ready() {
  is_readable_ = true;
  flush();
  update_interest();
  if (!is_shutting_down_) return;
  buffer_.resize(max_payload_bytes);
  read_socket(buffer_);
}

// Closing with unread bytes would reset the connection and drop undelivered frames. So half-close
// it, and discard input until the peer closes its side.
void TcpLink::shut_down() {
  is_shutting_down_ = true;
  if (!connection_) return disconnect("was disconnected by this rank");
  if (control_) {
    control_->set_interest(os::Interest::none);
    control_->get_socket().finish_sending();
  }
  streams_.discard_input();
  update_interest();
  if (!has_unsent_data_) finish_sending();
}

}  // namespace unisono::tcp
