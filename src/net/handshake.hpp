// Mutual authentication of a new connection with a secret of its two ends, which is never sent.
//
// Both sides first send a greeting: magic, version, purpose, TlsPolicy, identity and a fresh nonce.
// Let H(label) be HMAC-SHA256(secret, label + the dialer's greeting + the acceptor's).
//
// If either side requires TLS, a TLS 1.3 handshake with the pre-shared key H("K") follows, so an
// altered greeting fails it. Otherwise the connection stays unencrypted: the dialer sends H("D"),
// and if that is valid the acceptor replies with H("A").
//
// In both cases the dialer completes last, so it reconnects if the acceptor drops the connection.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "config/settings.hpp"
#include "os/poller.hpp"

namespace unisono::tcp {

enum class Purpose : std::uint8_t { link, store };

struct Credentials {
  Purpose purpose;
  /// The secret that is shared with the peer that claims `identity`, or nullopt if there is none.
  std::function<std::optional<std::string>(int identity)> get_secret;
  int identity = 0;
  Encryption encryption = Encryption::remote;
  /// True for a peer whose connection will carry only wake-ups.
  std::function<bool(int identity)> needs_no_encryption = nullptr;
};

/// What one side's Encryption means for one connection.
enum class TlsPolicy : std::uint8_t { forbidden, required, optional };

class Tls;

class Handshake {
 public:
  /// A shared_acceptor sends nothing until the peer's first byte has identified the protocol.
  enum class Role : std::uint8_t { dialer, acceptor, shared_acceptor };
  enum class State : std::uint8_t {
    connecting,
    authenticating,
    authenticated,
    refused,            // No listener at the address.
    protocol_mismatch,  // The listener is not the expected Unisono endpoint.
    rejected,           // The peer has another secret, version or encryption setting.
    broken,             // A transient error.
    unavailable,  // Accepted, then closed, stalled or answered HTTP 502 to 504, as a proxy does.
    silent,  // Read up to the end of the stream without a reply, which a stalled proxy does not.
    torch_client,  // The first byte is that of PyTorch's TCPStore. Only for a shared_acceptor.
  };

  /// Calls `on_end` from the poller on success or failure; `on_end` may destroy the Handshake.
  /// `credentials` must outlive it. A peer that is not `expected_peer` receives no proof.
  Handshake(os::Poller& poller, os::Socket socket, Role role, const Credentials& credentials,
            std::function<void()> on_end, std::optional<int> expected_peer = std::nullopt);
  ~Handshake();

  [[nodiscard]] State get_state() const { return state_; }
  [[nodiscard]] const std::string& get_failure() const { return failure_; }
  [[nodiscard]] const std::string& get_received_bytes() const { return received_; }
  [[nodiscard]] int get_peer() const { return peer_; }
  [[nodiscard]] bool has_peer_greeting() const { return has_peer_greeting_; }
  [[nodiscard]] bool is_half_closed() const { return is_half_closed_; }
  /// Sends the end of the stream. If the peer then closes without a reply, the state is `silent`.
  void half_close();
  std::unique_ptr<os::PolledSocket> release();

 private:
  void advance();
  void send_greeting();
  bool receive_up_to(std::size_t size);
  bool check_magic();
  bool check_greeting();
  [[nodiscard]] std::string sign_transcript(const char* label) const;
  void start_authentication();
  void check_proof();
  void reject_secret();
  void advance_tls();
  void finish(State state, std::string failure = {});

  std::unique_ptr<os::PolledSocket> connection_;
  Role role_;
  const Credentials& credentials_;
  std::function<void()> on_end_;
  std::optional<int> expected_peer_;
  State state_ = State::connecting;
  std::string greeting_;
  std::string received_;
  int peer_ = -1;
  TlsPolicy local_policy_ = TlsPolicy::required;
  TlsPolicy remote_policy_ = TlsPolicy::required;
  std::string secret_;
  bool has_peer_greeting_ = false;
  bool is_half_closed_ = false;
  std::unique_ptr<Tls> tls_;
  std::string failure_;
};

}  // namespace unisono::tcp
