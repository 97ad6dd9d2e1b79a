// The base class of every transport's link: a socket to the peer, which closes if the peer exits.
#pragma once

#include "net/tls.hpp"
#include "os/poller.hpp"
#include "os/system.hpp"
#include "transport/link.hpp"

namespace unisono {

class SocketLink : public Link {
 public:
  virtual void attach(std::unique_ptr<os::PolledSocket> connection) {
    connection_ = std::move(connection);
    peer_host_ = connection_->get_socket().get_peer_address().host;
    connection_->set_ready_callback([this] { handle_ready(); });
    connection_->set_interest(os::Interest::read);
    was_connected_ = true;
  }
  /// Only called if LinkFactory::sends_frames_on_socket().
  virtual void attach_control(std::unique_ptr<os::PolledSocket> /*connection*/) {}
  /// The number of additional connections that either end has requested, for attach_stream().
  [[nodiscard]] virtual int get_requested_stream_count() const { return 0; }
  virtual void attach_stream(int /*index*/, std::unique_ptr<os::PolledSocket> /*connection*/) {}
  [[nodiscard]] bool was_attached() const { return !peer_host_.empty() || connection_; }

  virtual void disconnect(std::string reason) {
    if (disconnect_reason_.empty()) disconnect_reason_ = std::move(reason);
    connection_.reset();
  }
  [[nodiscard]] const std::string& get_peer_host() const { return peer_host_; }

  /// Must be called several times a second.
  virtual void process_timers(Instant /*now*/) {}
  /// Starts a graceful shutdown, which is complete once is_disconnected().
  virtual void shut_down() = 0;

 protected:
  using Link::Link;

  virtual void handle_ready() = 0;
  static std::string describe_failure(int status) {
    return "is no longer reachable: " + tcp::describe_stream_error(status);
  }

  std::unique_ptr<os::PolledSocket> connection_;
  std::string peer_host_;
};

}  // namespace unisono
