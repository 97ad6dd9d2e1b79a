// A link over a TCP connection. Where possible, socket calls use the caller's buffers directly.
// If one connection cannot fill the link, large payloads travel over a StreamSet instead.
#pragma once

#include "transport/link_factory.hpp"
#include "transport/tcp/exit_detector.hpp"
#include "transport/tcp/stream_set.hpp"
#include "transport/tcp/stream_tuner.hpp"

namespace unisono::tcp {

std::unique_ptr<LinkFactory> create_link_factory();

class TcpLink final : public SocketLink {
 public:
  explicit TcpLink(
      std::shared_ptr<StreamResources> resources = std::make_shared<StreamResources>());

  /// The link needs both connections, in either order. See ExitDetector.
  void attach(std::unique_ptr<os::PolledSocket> connection) override;
  void attach_control(std::unique_ptr<os::PolledSocket> connection) override;
  [[nodiscard]] int get_requested_stream_count() const override;
  void attach_stream(int index, std::unique_ptr<os::PolledSocket> connection) override;

  bool is_writable(std::size_t size) override;
  void send(const FrameHeader& header, const std::byte* payload) override;
  bool flush() override;
  const FrameHeader* peek() override;
  const std::byte* peek_payload() override;
  bool receive_into(std::byte* payload) override;
  void release() override;
  bool may_have_frames() override {
    return is_readable_ || has_header_ || get_buffered_bytes() != 0;
  }
  void announce_notice() override;
  bool are_notices_durable() override { return detector_.are_notices_durable(Clock::now()); }
  std::uint32_t get_announced_notice_count() override { return detector_.get_notice_count(); }
  void process_timers(Instant now) override;
  void disconnect(std::string reason) override;
  void shut_down() override;

 private:
  void handle_ready() override;
  void poll_control();
  void handle_end_of_data(int status);
  void update_state();
  void stop_writing(int status);
  void finish_sending();
  void update_interest();
  /// The number of stripes for the next large payload, or 0 to send it after its header.
  int select_stripe_count(std::size_t size);
  bool receive_stripes(std::byte* destination);
  [[nodiscard]] std::size_t get_buffered_bytes() const { return end_ - begin_; }
  /// Reads up to `extra_bytes` past `min_bytes`. Returns whether `min_bytes` are buffered.
  bool fill_buffer(std::size_t min_bytes, std::size_t extra_bytes);
  std::size_t read_socket(Bytes destination);

  SendBacklog backlog_;
  bool has_unsent_data_ = false;  // In `backlog_` or in `streams_`.
  int write_error_ = 0;

  const std::shared_ptr<StreamResources> resources_;
  StreamSet streams_;
  StreamTuner tuner_;
  bool is_tuned_ = false;
  int remote_stream_count_ = 0;  // The highest that the peer has requested.
  int stripe_count_ = 0;         // Of the current frame.
  bool awaits_stripes_ = false;
  bool are_stripes_staged_ = false;  // They are being received into `staged_payload_`.
  std::vector<std::byte> staged_payload_;

  std::vector<std::byte> buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  FrameHeader header_;
  bool has_header_ = false;
  std::size_t consumed_bytes_ = 0;
  bool is_readable_ = true;
  bool is_shutting_down_ = false;

  std::unique_ptr<os::PolledSocket> control_;
  ExitDetector detector_{os::resets_sockets_at_exit};
  /// The wall clock minus the steady clock, at the last poll. A suspension increases it.
  Millis clock_offset_ = Millis::max();
  // The data connection's final status, and the deadline for the control connection to end too.
  int end_status_ = 0;
  Instant end_deadline_;
};

}  // namespace unisono::tcp
