#include "api/join_monitor.hpp"

namespace unisono {

// It ignores UNISONO_ENCRYPT, so that a differing value is reported by the new group's bootstrap.
void JoinMonitor::start_listening(Listener listener, int identity) {
  connector_.emplace(poller_, std::move(listener), keys_, identity, Encryption::remote,
                     static_cast<Client&>(*this));
}

void JoinMonitor::connect_to(int peer, const tcp::Routes& routes) {
  // How long a peer that refuses connections has to connect in the other direction.
  constexpr Millis refusal_timeout{1000};
  if (needs_connection(peer)) connector_->dial(peer, routes, Millis(0), refusal_timeout);
}

void JoinMonitor::poll_events(Millis timeout) {
  if (connector_) timeout = std::min(timeout, time_until(connector_->process_timers(Clock::now())));
  poller_.wait(timeout);
}

void JoinMonitor::send_initialized(int peer) {
  if (const auto& connection = peers_.at(peer).connection)
    std::ignore = connection->get_socket().send(to_bytes("!"));
}

void JoinMonitor::close_all() {
  stop_listening();
  for (const auto& [peer, status] : peers_) handle_unreachable(peer, "was disconnected");
}

void JoinMonitor::handle_connected(int peer, std::unique_ptr<os::PolledSocket> connection) {
  peers_[peer] = {State::connected, std::move(connection), {}};
  peers_[peer].connection->set_ready_callback([this, peer] { receive_payload(peer); });
  receive_payload(peer);  // TLS may have read it ahead.
}

void JoinMonitor::receive_payload(int peer) {
  Peer& status = peers_[peer];
  std::byte payload{};
  const auto result = status.connection->get_socket().receive({&payload, 1});
  if (result == 1U) status.state = State::initialized;
  if (result) return status.connection->set_interest(os::Interest::read);
  handle_unreachable(peer, os::is_closed_by_peer(result.error()) ? "exited or disconnected"
                                                                 : "is no longer reachable");
}

void JoinMonitor::handle_unreachable(int peer, std::string reason) {
  peers_[peer] = {State::disconnected, nullptr, std::move(reason)};
}

}  // namespace unisono
