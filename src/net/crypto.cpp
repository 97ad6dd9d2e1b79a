#include "net/crypto.hpp"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/evp.h>

#include "base/text.hpp"
#include "os/system.hpp"

namespace unisono::tcp {
namespace {

constexpr std::size_t x25519_bytes = 32;

const unsigned char* to_unsigned(std::string_view text) {
  // OpenSSL takes a null pointer as an absent argument, not as an empty one.
  return reinterpret_cast<const unsigned char*>(text.empty() ? "" : text.data());
}

unsigned char* to_output(std::string& text) {
  return reinterpret_cast<unsigned char*>(text.data());
}

}  // namespace

ossl_lib_ctx_st* get_crypto_context() {
  static OSSL_LIB_CTX* const context = [] {
    // A store's thread still uses OpenSSL while the process exits.
    OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
    return OSSL_LIB_CTX_new();
  }();
  return context;
}

std::string compute_hmac(std::string_view key, std::string_view message) {
  std::string digest(hmac_bytes, '\0');
  if (EVP_Q_mac(get_crypto_context(), "HMAC", nullptr, "SHA256", nullptr, to_unsigned(key),
                key.size(), to_unsigned(message), message.size(), to_output(digest), digest.size(),
                nullptr) != nullptr)
    return digest;
  ERR_clear_error();
  return os::generate_random_bytes(hmac_bytes);
}

bool is_equal_in_constant_time(std::string_view first, std::string_view second) {
  return first.size() == second.size() &&
         CRYPTO_memcmp(first.data(), second.data(), first.size()) == 0;
}

KeyPair KeyPair::generate() { return KeyPair(os::generate_random_bytes(x25519_bytes)); }

KeyPair::KeyPair(std::string private_key)
    : private_key_(std::move(private_key)),
      public_key_(x25519_bytes, '\0'),
      key_(EVP_PKEY_new_raw_private_key_ex(get_crypto_context(), "X25519", nullptr,
                                           to_unsigned(private_key_), private_key_.size()),
           EVP_PKEY_free) {
  std::size_t size = public_key_.size();
  if (key_ && EVP_PKEY_get_raw_public_key(key_.get(), to_output(public_key_), &size) == 1) return;
  ERR_clear_error();
  throw_error(ErrorKind::system, "{} cannot create an X25519 key from {} bytes",
              OpenSSL_version(OPENSSL_VERSION), private_key_.size());
}

std::optional<std::string> KeyPair::derive_secret(std::string_view peer_public_key,
                                                  std::string_view salt) const {
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> peer_key(
      EVP_PKEY_new_raw_public_key_ex(get_crypto_context(), "X25519", nullptr,
                                     to_unsigned(peer_public_key), peer_public_key.size()),
      EVP_PKEY_free);
  const std::unique_ptr<EVP_PKEY_CTX, decltype(&EVP_PKEY_CTX_free)> exchange(
      EVP_PKEY_CTX_new_from_pkey(get_crypto_context(), key_.get(), nullptr), EVP_PKEY_CTX_free);
  std::string point(x25519_bytes, '\0');
  std::size_t size = point.size();
  // EVP_PKEY_derive() rejects the keys of small order, whose result anyone could compute.
  if (peer_key && exchange && EVP_PKEY_derive_init(exchange.get()) == 1 &&
      EVP_PKEY_derive_set_peer_ex(exchange.get(), peer_key.get(), 0) == 1 &&
      EVP_PKEY_derive(exchange.get(), to_output(point), &size) == 1)
    return compute_hmac(salt, point);  // HKDF-Extract (RFC 5869).
  ERR_clear_error();
  return std::nullopt;
}

std::optional<std::string> KeyRing::get_secret(int peer) {
  const auto found = peers_.find(peer);
  if (found == peers_.end()) return std::nullopt;
  auto& [public_key, secret] = found->second;
  if (!secret) secret = key_pair_.derive_secret(public_key, salt_);
  return secret;
}

}  // namespace unisono::tcp
