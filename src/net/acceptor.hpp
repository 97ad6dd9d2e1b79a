// A listener that delivers only connections that complete the handshake.
#pragma once

#include <functional>
#include <list>

#include "net/handshake.hpp"
#include "net/listener.hpp"

namespace unisono::tcp {

class Acceptor {
 public:
  /// Beyond either limit the oldest pending connection is dropped. A legitimate peer reconnects.
  static constexpr std::size_t max_pending = 128;
  static constexpr Millis handshake_timeout{10'000};

  using AcceptHandler = std::function<void(std::unique_ptr<os::PolledSocket> connection, int peer)>;

  /// Called for a Unisono client with another secret, version or encryption setting.
  using RejectHandler = std::function<void(const std::string& host, const std::string& reason)>;

  /// Takes an unauthenticated client of PyTorch's TCPStore, and the bytes read from it so far.
  using TorchClientHandler =
      std::function<void(std::unique_ptr<os::PolledSocket> connection, std::string_view received)>;

  Acceptor(os::Poller& poller, Listener listener, Credentials credentials, AcceptHandler on_accept,
           RejectHandler on_reject = nullptr, TorchClientHandler on_torch_client = nullptr);

  /// Must be called periodically.
  void process_timers(Instant now);

 private:
  struct PendingHandshake {
    std::unique_ptr<Handshake> handshake;
    Instant accepted_at;
    std::string peer_host;
  };

  void accept(os::PolledSocket& listener);

  os::Poller& poller_;
  std::list<os::PolledSocket> listeners_;
  Credentials credentials_;
  AcceptHandler on_accept_;
  RejectHandler on_reject_;
  TorchClientHandler on_torch_client_;
  std::list<PendingHandshake> pending_;
};

}  // namespace unisono::tcp
