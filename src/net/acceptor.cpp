#include "net/acceptor.hpp"

namespace unisono::tcp {

Acceptor::Acceptor(os::Poller& poller, Listener listener, Credentials credentials,
                   AcceptHandler on_accept, RejectHandler on_reject,
                   TorchClientHandler on_torch_client)
    : poller_(poller),
      credentials_(std::move(credentials)),
      on_accept_(std::move(on_accept)),
      on_reject_(std::move(on_reject)),
      on_torch_client_(std::move(on_torch_client)) {
  for (os::Socket& socket : listener.sockets) {
    os::PolledSocket& polled = listeners_.emplace_back(poller, std::move(socket));
    polled.set_ready_callback([this, &polled] { accept(polled); });
    polled.set_interest(os::Interest::read);
  }
}

// Accepts one connection per loop iteration, so pending handshakes can advance before eviction.
void Acceptor::accept(os::PolledSocket& listener) {
  os::Socket socket = listener.get_socket().accept();
  if (!socket) {
    // Out of descriptors, the listener would spin the loop. process_timers() resumes polling.
    if (socket.get_status() != 0) listener.set_interest(os::Interest::none);
    return;
  }
  if (pending_.size() == max_pending) pending_.pop_front();
  const auto entry = pending_.insert(
      pending_.end(), {nullptr, Clock::now(), on_reject_ ? socket.get_peer_address().host : ""});
  const auto role = on_torch_client_ ? Handshake::Role::shared_acceptor : Handshake::Role::acceptor;
  entry->handshake =
      std::make_unique<Handshake>(poller_, std::move(socket), role, credentials_, [this, entry] {
        const auto handshake = std::move(entry->handshake);
        if (on_reject_ && handshake->get_state() == Handshake::State::rejected)
          on_reject_(entry->peer_host, handshake->get_failure());
        pending_.erase(entry);
        if (handshake->get_state() == Handshake::State::authenticated)
          on_accept_(handshake->release(), handshake->get_peer());
        if (handshake->get_state() == Handshake::State::torch_client)
          on_torch_client_(handshake->release(), handshake->get_received_bytes());
      });
}

void Acceptor::process_timers(Instant now) {
  while (!pending_.empty() && now - pending_.front().accepted_at > handshake_timeout)
    pending_.pop_front();
  for (os::PolledSocket& listener : listeners_) listener.set_interest(os::Interest::read);
}

}  // namespace unisono::tcp
