#include "net/handshake.hpp"

#include <array>

#include "base/text.hpp"
#include "base/wire.hpp"
#include "net/crypto.hpp"
#include "net/tls.hpp"
#include "os/system.hpp"

namespace unisono::tcp {
namespace {

constexpr std::string_view magic = "UNISONO";
// The blank line makes an HTTP server reply immediately instead of waiting for more headers.
constexpr std::string_view greeting_suffix = "\r\n\r\n";
constexpr std::size_t nonce_bytes = 16;
constexpr std::size_t greeting_bytes =
    magic.size() + 2 + 1 + 1 + 4 + nonce_bytes + greeting_suffix.size();
constexpr std::size_t proof_bytes = hmac_bytes;
constexpr const char* foreign_server_message = "something that is not Unisono listens there";

TlsPolicy select_tls_policy(Encryption encryption, const os::Socket& socket) {
  if (encryption == Encryption::none) return TlsPolicy::forbidden;
  const bool is_exempt =
      encryption == Encryption::remote && os::is_loopback(socket.get_peer_address().host);
  return is_exempt ? TlsPolicy::optional : TlsPolicy::required;
}

}  // namespace

Handshake::Handshake(os::Poller& poller, os::Socket socket, Role role,
                     const Credentials& credentials, std::function<void()> on_end,
                     std::optional<int> expected_peer)
    : connection_(std::make_unique<os::PolledSocket>(poller, std::move(socket))),
      role_(role == Role::dialer ? role : Role::acceptor),
      credentials_(credentials),
      on_end_(std::move(on_end)),
      expected_peer_(expected_peer) {
  connection_->set_ready_callback([this] {
    advance();
    if (state_ > State::authenticating) {
      const auto callback = std::move(on_end_);
      callback();
    }
  });
  if (role == Role::acceptor) {
    send_greeting();
  } else if (role == Role::shared_acceptor) {
    state_ = State::authenticating;
    connection_->set_interest(os::Interest::read);
  } else {
    connection_->set_interest(os::Interest::write);
  }
}

Handshake::~Handshake() = default;

std::unique_ptr<os::PolledSocket> Handshake::release() {
  connection_->set_ready_callback(nullptr);
  return std::move(connection_);
}

void Handshake::half_close() {
  is_half_closed_ = true;
  connection_->get_socket().finish_sending();
}

void Handshake::send_greeting() {
  state_ = State::authenticating;
  local_policy_ = select_tls_policy(credentials_.encryption, connection_->get_socket());
  wire::Writer fields;
  fields.write_integer(wire::version)
      .write_integer(static_cast<std::uint8_t>(credentials_.purpose))
      .write_integer(std::to_underlying(local_policy_))
      .write_integer<std::int32_t>(credentials_.identity);
  greeting_ = std::string(magic) + fields.take_data();
  greeting_.append(os::generate_random_bytes(nonce_bytes)).append(greeting_suffix);
  // The handshake fits in the send buffer of a new socket. The next receive reports any error.
  std::ignore = connection_->get_socket().send(to_bytes(greeting_));
  connection_->set_interest(os::Interest::read);
}

void Handshake::advance() {
  if (state_ == State::connecting) {
    const int status = connection_->get_socket().get_status();
    if (status == 0) return send_greeting();
    return finish(os::is_connection_refused(status) ? State::refused : State::broken,
                  os::describe_error(status));
  }
  if (!has_peer_greeting_) {
    if (!receive_up_to(greeting_bytes) || !check_greeting()) return;
    has_peer_greeting_ = true;
    start_authentication();
  }
  tls_ ? advance_tls() : check_proof();
}

void Handshake::start_authentication() {
  // An unknown peer fails in the same way as one with a wrong secret.
  const auto secret = credentials_.get_secret(peer_);
  secret_ = secret ? *secret : os::generate_random_bytes(hmac_bytes);
  const auto& is_exempt = credentials_.needs_no_encryption;
  if ((local_policy_ == TlsPolicy::required || remote_policy_ == TlsPolicy::required) &&
      !(is_exempt && is_exempt(peer_))) {
    tls_ = std::make_unique<Tls>(role_ == Role::dialer ? Tls::Role::client : Tls::Role::server,
                                 sign_transcript("K"));
  } else if (role_ == Role::dialer) {
    std::ignore = connection_->get_socket().send(to_bytes(sign_transcript("D")));
  }
}

void Handshake::check_proof() {
  if (!receive_up_to(greeting_bytes + proof_bytes)) return;
  const bool is_valid = is_equal_in_constant_time(
      received_.substr(greeting_bytes), sign_transcript(role_ == Role::dialer ? "A" : "D"));
  if (role_ == Role::acceptor) {
    // A proof of zeros tells the dialer that its secret is wrong, and reveals nothing.
    std::ignore = connection_->get_socket().send(
        to_bytes(is_valid ? sign_transcript("A") : std::string(proof_bytes, 0)));
  }
  is_valid ? finish(State::authenticated) : reject_secret();
}

void Handshake::reject_secret() {
  const char* alternative = tls_ ? ", or the TLS handshake was altered or replayed" : "";
  finish(State::rejected,
         credentials_.purpose == Purpose::store
             ? format_text("it has another job's secret{}; set UNISONO_TOKEN to the same long "
                           "random text on all hosts, or give them the same ~/.unisono/secret",
                           alternative)
             : format_text("it does not have the key that it published, or has another "
                           "UNISONO_TOKEN or ~/.unisono/secret{}",
                           alternative));
}

void Handshake::advance_tls() {
  const auto progress = tls_->advance_handshake(connection_->get_socket());
  if (!progress && progress.error() == os::get_protocol_error()) return reject_secret();
  if (!progress) return finish(State::unavailable, "it closed the connection");
  if (*progress == Tls::Progress::pending) return connection_->set_interest(os::Interest::read);
  connection_->get_socket().set_filter(std::move(tls_));
  finish(State::authenticated);
}

bool Handshake::receive_up_to(std::size_t size) {
  std::array<std::byte, greeting_bytes + proof_bytes> block{};
  const auto count = connection_->get_socket().receive({block.data(), size - received_.size()});
  if (!count) {
    if (is_half_closed_ && received_.empty()) {
      finish(State::silent, "it reads requests but does not answer as Unisono does");
    } else {
      finish(State::unavailable, "it closed the connection");
    }
    return false;
  }
  received_ += to_string_view({block.data(), *count});
  if (greeting_.empty() && !received_.empty()) {
    if (received_[0] == '\0') {
      finish(State::torch_client);
      return false;
    }
    send_greeting();
  }
  if (!check_magic()) return false;
  connection_->set_interest(os::Interest::read);
  return received_.size() == size;
}

// Returns false, and ends the handshake, once `received_` cannot be the start of a greeting.
bool Handshake::check_magic() {
  const auto matches_prefix = [&](std::string_view prefix) {
    return prefix.starts_with(std::string_view(received_).substr(0, prefix.size()));
  };
  if (matches_prefix(magic)) return true;
  if (role_ == Role::dialer && matches_prefix("HTTP/")) {
    constexpr std::size_t status_offset = std::string_view("HTTP/1.1 ").size();
    if (received_.size() < status_offset + 3) return true;
    const std::string status = received_.substr(status_offset, 3);
    if (status == "502" || status == "503" || status == "504") {
      finish(State::unavailable, "it answered HTTP " + status);
      return false;
    }
  }
  finish(State::protocol_mismatch, foreign_server_message);
  return false;
}

bool Handshake::check_greeting() {
  wire::Reader reader(std::string_view(received_).substr(magic.size()));
  const auto version = reader.read_integer<std::uint16_t>();
  const auto purpose = reader.read_integer<std::uint8_t>();
  remote_policy_ = static_cast<TlsPolicy>(reader.read_integer<std::uint8_t>());
  const auto [lower_policy, higher_policy] = std::minmax(local_policy_, remote_policy_);
  peer_ = reader.read_integer<std::int32_t>();
  if (received_ == greeting_) {
    // Dialling a free port of the ephemeral range can connect a socket to itself.
    finish(State::refused, "connection refused");
  } else if (role_ == Role::acceptor && !received_.ends_with(greeting_suffix)) {
    finish(State::protocol_mismatch, foreign_server_message);
  } else if (expected_peer_ && peer_ != *expected_peer_) {
    finish(State::protocol_mismatch, "another job or rank listens there");
  } else if (version != wire::version) {
    finish(State::rejected,
           format_text("it speaks version {} of Unisono's protocol and this process "
                       "version {}; install the same release on both",
                       version, wire::version));
  } else if (purpose != static_cast<std::uint8_t>(credentials_.purpose)) {
    finish(State::protocol_mismatch, "another part of Unisono listens there");
  } else if (lower_policy == TlsPolicy::forbidden && higher_policy == TlsPolicy::required) {
    finish(State::rejected,
           "UNISONO_ENCRYPT is 0 on only one of the two sides; give it the same value on both");
  }
  return state_ == State::authenticating;
}

std::string Handshake::sign_transcript(const char* label) const {
  const auto peer_greeting = received_.substr(0, greeting_bytes);
  const auto transcript =
      role_ == Role::dialer ? greeting_ + peer_greeting : peer_greeting + greeting_;
  return compute_hmac(secret_, label + transcript);
}

void Handshake::finish(State state, std::string failure) {
  state_ = state;
  failure_ = std::move(failure);
  connection_->set_interest(os::Interest::none);
}

}  // namespace unisono::tcp
