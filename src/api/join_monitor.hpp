// TCP connections between rank 0 and the processes that it admits. They exist before the new
// group's links do, so that each side detects the other's exit while that group initializes.
// The only payload is one byte, with which a joining process reports that it has initialized.
#pragma once

#include <map>

#include "net/connector.hpp"

namespace unisono {

class JoinMonitor final : tcp::Connector::Client {
 public:
  enum class State : std::uint8_t { connecting, connected, initialized, disconnected };

  [[nodiscard]] const std::string& get_public_key() const {
    return keys_.get_key_pair().get_public_key();
  }
  void pin_key(int peer, std::string public_key) { keys_.add_peer(peer, std::move(public_key)); }
  /// Accepts connections on `listener` from pinned peers, until stop_listening().
  void start_listening(Listener listener, int identity);
  void stop_listening() { connector_.reset(); }
  /// Both sides call this, so one open direction is enough.
  void connect_to(int peer, const tcp::Routes& routes);
  /// Processes network events, and waits up to `timeout` for the first.
  void poll_events(Millis timeout);
  void send_initialized(int peer);
  void close_all();

  [[nodiscard]] State get_state(int peer) const { return peers_.at(peer).state; }
  /// Phrased to follow the peer's name, such as "exited or disconnected".
  [[nodiscard]] const std::string& get_disconnect_reason(int peer) const {
    return peers_.at(peer).disconnect_reason;
  }

 private:
  struct Peer {
    State state = State::connecting;
    std::unique_ptr<os::PolledSocket> connection;
    std::string disconnect_reason;
  };

  bool needs_connection(int peer) override { return peers_[peer].state == State::connecting; }
  bool should_race(int /*peer*/) override { return false; }
  void handle_connected(int peer, std::unique_ptr<os::PolledSocket> connection) override;
  bool needs_control(int /*peer*/) override { return false; }
  void attach_control(int /*peer*/, std::unique_ptr<os::PolledSocket> /*connection*/) override {}
  bool is_excluded(int /*peer*/) override { return false; }
  std::string get_status_report() override { return {}; }
  void handle_unreachable(int peer, std::string reason) override;
  void receive_payload(int peer);

  tcp::KeyRing keys_;
  os::Poller poller_;
  std::map<int, Peer> peers_;
  std::optional<tcp::Connector> connector_;
};

}  // namespace unisono
