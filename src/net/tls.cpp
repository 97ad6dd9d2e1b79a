#include "net/tls.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <array>

#include "net/crypto.hpp"
#include "os/cpu_features.hpp"
#include "os/system.hpp"

namespace unisono::tcp {
namespace {

constexpr std::size_t max_record_bytes = SSL3_RT_MAX_PLAIN_LENGTH;
constexpr std::size_t min_input_bytes = 8 * KiB;
constexpr std::string_view key_identity = "unisono";

}  // namespace

// OpenSSL reads and writes a Tls's buffers through a BIO, and asks it for the pre-shared key.
struct Tls::Callbacks {
  static int write_ciphertext(BIO* bio, const char* data, std::size_t size, std::size_t* written) {
    const ConstBytes bytes = to_bytes({data, size});
    auto& output = static_cast<Tls*>(BIO_get_data(bio))->output_;
    output.insert(output.end(), bytes.begin(), bytes.end());
    *written = size;
    return 1;
  }

  static int read_ciphertext(BIO* bio, char* data, std::size_t size, std::size_t* read) {
    Tls& tls = *static_cast<Tls*>(BIO_get_data(bio));
    const Bytes destination(reinterpret_cast<std::byte*>(data), size);
    if (tls.handshake_socket_ != nullptr) {
      const os::IoResult count = tls.handshake_socket_->receive_unfiltered(destination);
      if (!count) tls.receive_error_ = count.error();
      *read = count.value_or(0);
    } else {
      *read = std::min(size, tls.unread_input_.size());
      copy_bytes(destination.data(), tls.unread_input_.data(), *read);
      tls.unread_input_ = tls.unread_input_.subspan(*read);
    }
    BIO_clear_retry_flags(bio);
    if (*read == 0) BIO_set_retry_read(bio);
    return *read != 0 ? 1 : 0;
  }

  // NOLINTNEXTLINE(google-runtime-int): OpenSSL's signature.
  static long control_bio(BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  }

  // The session's cipher suite only selects the hash, which both of the enabled suites share.
  static int find_session(SSL* ssl, const unsigned char* /*identity*/, std::size_t /*size*/,
                          SSL_SESSION** result) {
    constexpr std::array<unsigned char, 2> aes_128_gcm_sha256{0x13, 0x01};
    const std::string& key = static_cast<Tls*>(BIO_get_data(SSL_get_rbio(ssl)))->key_;
    SSL_SESSION* session = SSL_SESSION_new();
    if (session == nullptr ||
        SSL_SESSION_set1_master_key(session, reinterpret_cast<const unsigned char*>(key.data()),
                                    key.size()) != 1 ||
        SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, aes_128_gcm_sha256.data())) != 1 ||
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) != 1) {
      SSL_SESSION_free(session);
      return 0;
    }
    *result = session;
    return 1;
  }

  static int use_session(SSL* ssl, const EVP_MD* /*hash*/, const unsigned char** identity,
                         std::size_t* size, SSL_SESSION** result) {
    *identity = reinterpret_cast<const unsigned char*>(key_identity.data());
    *size = key_identity.size();
    return find_session(ssl, nullptr, 0, result);
  }

  static BIO_METHOD* create_bio_method() {
    BIO_METHOD* method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "unisono");
    if (method == nullptr) return nullptr;
    BIO_meth_set_write_ex(method, write_ciphertext);
    BIO_meth_set_read_ex(method, read_ciphertext);
    BIO_meth_set_ctrl(method, control_bio);
    return method;
  }

  static SSL_CTX* create_context() {
    SSL_CTX* context = SSL_CTX_new_ex(get_crypto_context(), nullptr, TLS_method());
    // With the options below, a connection uses ChaCha20 only if either side prefers it.
    const char* suites = os::has_aes_instructions()
                             ? "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256"
                             : "TLS_CHACHA20_POLY1305_SHA256:TLS_AES_128_GCM_SHA256";
    if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
        SSL_CTX_set_ciphersuites(context, suites) != 1 ||
        SSL_CTX_set1_groups_list(context, "X25519") != 1) {
      SSL_CTX_free(context);
      return nullptr;
    }
    SSL_CTX_set_options(context, SSL_OP_CIPHER_SERVER_PREFERENCE | SSL_OP_PRIORITIZE_CHACHA);
    SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    // An unread ticket would turn the client's exit into a connection reset.
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_max_cert_list(context, 0);  // No certificate is valid, so none is parsed.
    SSL_CTX_set_psk_find_session_callback(context, find_session);
    SSL_CTX_set_psk_use_session_callback(context, use_session);
    return context;
  }
};

std::string describe_stream_error(int status) {
  return status == os::get_protocol_error()
             ? "data on the connection failed TLS authentication, so it was corrupted or altered "
               "in transit"
             : os::describe_error(status);
}

Tls::Tls(Role role, std::string key, std::uint64_t records_per_key)
    : role_(role), key_(std::move(key)), records_per_key_(records_per_key) {
  static SSL_CTX* const context = Callbacks::create_context();
  static const BIO_METHOD* const method = Callbacks::create_bio_method();
  ssl_ = context != nullptr && method != nullptr ? SSL_new(context) : nullptr;
  BIO* bio = ssl_ != nullptr ? BIO_new(method) : nullptr;
  if (bio == nullptr) {
    ERR_clear_error();
    receive_error_ = os::get_protocol_error();
    return;
  }
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_, bio, bio);
  if (role == Role::server) {
    SSL_set_accept_state(ssl_);
  } else {
    SSL_set_connect_state(ssl_);
    SSL_set_verify(ssl_, SSL_VERIFY_PEER, nullptr);
  }
}

Tls::~Tls() { SSL_free(ssl_); }

// The handshake's messages fit in the send buffer of a new socket.
std::expected<Tls::Progress, int> Tls::advance_handshake(const os::Socket& socket) {
  if (receive_error_ != 0) return std::unexpected(receive_error_);
  handshake_socket_ = &socket;
  char confirmation = 0;
  const bool is_complete = SSL_do_handshake(ssl_) == 1 &&
                           (role_ == Role::server ? SSL_write(ssl_, &confirmation, 1)
                                                  : SSL_read(ssl_, &confirmation, 1)) == 1;
  handshake_socket_ = nullptr;
  if (!is_complete) {
    check_failure(socket);
  } else if (SSL_session_reused(ssl_) != 1) {
    receive_error_ = os::get_protocol_error();  // The peer has not used the pre-shared key.
  }
  if (receive_error_ != 0) return std::unexpected(receive_error_);
  if (const auto is_flushed = flush_output(socket); !is_flushed)
    return std::unexpected(is_flushed.error());
  return is_complete ? Progress::established : Progress::pending;
}

os::IoResult Tls::send(const os::Socket& socket, ConstBytes head, ConstBytes tail) {
  std::size_t consumed_bytes = 0;
  if (head.empty()) std::swap(head, tail);
  if (is_last_byte_withheld_ && !head.empty()) {
    head = head.subspan(1);
    consumed_bytes = 1;
  }
  while (true) {
    if (consumed_bytes != 0) {
      const auto is_flushed = flush_output(socket);
      if (!is_flushed) return std::unexpected(is_flushed.error());
      is_last_byte_withheld_ = !*is_flushed;
      if (is_last_byte_withheld_) return consumed_bytes - 1;
    }
    if (head.empty() && tail.empty()) return consumed_bytes;
    // A short remainder joins the batch, since it would cost a packet and a system call.
    const std::size_t remaining_bytes = head.size() + tail.size();
    const std::size_t batch_end =
        consumed_bytes +
        (remaining_bytes < max_batch_bytes + max_record_bytes ? remaining_bytes : max_batch_bytes);
    while (consumed_bytes < batch_end) {
      const std::size_t byte_count = write_record(head, tail);
      if (byte_count == 0) return std::unexpected(os::get_protocol_error());
      consumed_bytes += byte_count;
    }
  }
}

std::size_t Tls::write_record(ConstBytes& head, ConstBytes& tail) {
  if (head.empty()) std::swap(head, tail);
  ConstBytes plaintext = slice(head, 0, max_record_bytes);
  head = head.subspan(plaintext.size());
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only the copied bytes are read.
  std::array<std::byte, max_record_bytes> joined;
  if (plaintext.size() < max_record_bytes && !tail.empty()) {
    const ConstBytes suffix = slice(tail, 0, max_record_bytes - plaintext.size());
    tail = tail.subspan(suffix.size());
    copy_bytes(joined.data(), plaintext.data(), plaintext.size());
    copy_bytes(joined.data() + plaintext.size(), suffix.data(), suffix.size());
    plaintext = std::span(joined).first(plaintext.size() + suffix.size());
  }
  const bool has_key = ++record_count_ % records_per_key_ != 0 ||
                       SSL_key_update(ssl_, SSL_KEY_UPDATE_NOT_REQUESTED) == 1;
  std::size_t written = 0;
  if (has_key && SSL_write_ex(ssl_, plaintext.data(), plaintext.size(), &written) == 1)
    return written;
  ERR_clear_error();
  return 0;
}

std::expected<bool, int> Tls::flush_output(const os::Socket& socket) {
  if (output_.empty()) return true;
  const os::IoResult count = socket.send_unfiltered(std::span(output_).subspan(sent_bytes_));
  if (!count) return std::unexpected(count.error());
  sent_bytes_ += *count;
  if (sent_bytes_ != output_.size()) return false;
  output_.clear();
  sent_bytes_ = 0;
  return true;
}

os::IoResult Tls::receive(const os::Socket& socket, Bytes buffer) {
  std::size_t filled_bytes = 0;
  for (bool is_socket_empty = false; filled_bytes < buffer.size() && receive_error_ == 0;) {
    if (unread_input_.empty() && SSL_pending(ssl_) == 0) {
      if (is_socket_empty || fill_input(socket) == 0) break;
      is_socket_empty = !was_input_full_;
    }
    std::size_t byte_count = 0;
    if (SSL_read_ex(ssl_, &buffer[filled_bytes], buffer.size() - filled_bytes, &byte_count) == 1) {
      filled_bytes += byte_count;
    } else {
      check_failure(socket);
    }
  }
  if (filled_bytes == 0 && receive_error_ != 0) return std::unexpected(receive_error_);
  return filled_bytes;
}

std::size_t Tls::fill_input(const os::Socket& socket) {
  if (input_.empty() || was_input_full_)
    input_.resize(std::clamp(4 * input_.size(), min_input_bytes, max_batch_bytes));
  const os::IoResult count = socket.receive_unfiltered(input_);
  if (!count) receive_error_ = count.error();
  unread_input_ = std::span(input_).first(count.value_or(0));
  was_input_full_ = unread_input_.size() == input_.size();
  return unread_input_.size();
}

void Tls::check_failure(const os::Socket& socket) {
  // SSL_get_error() would need the thread's error queue to be cleared before every call.
  if (BIO_should_retry(SSL_get_rbio(ssl_)) != 0) return;
  ERR_clear_error();  // Other users of OpenSSL on this thread share the error queue.
  if (receive_error_ == 0) receive_error_ = os::get_protocol_error();
  std::ignore = flush_output(socket);  // The alert tells the peer the cause.
}

}  // namespace unisono::tcp
