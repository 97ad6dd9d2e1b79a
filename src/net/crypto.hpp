// The cryptographic primitives that authenticate connections, from OpenSSL.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct ossl_lib_ctx_st;
struct evp_pkey_st;

namespace unisono::tcp {

/// Unisono's own OpenSSL context, which ignores the system's configuration file and is never freed.
ossl_lib_ctx_st* get_crypto_context();

inline constexpr std::size_t hmac_bytes = 32;

/// HMAC-SHA256. If OpenSSL is out of memory the result is random, so authentication fails.
std::string compute_hmac(std::string_view key, std::string_view message);
/// Takes a time that depends only on the sizes.
bool is_equal_in_constant_time(std::string_view first, std::string_view second);

/// An X25519 key pair.
class KeyPair {
 public:
  static KeyPair generate();
  /// Throws unless `private_key` has 32 bytes.
  explicit KeyPair(std::string private_key);

  [[nodiscard]] const std::string& get_private_key() const { return private_key_; }
  [[nodiscard]] const std::string& get_public_key() const { return public_key_; }
  /// A secret of hmac_bytes that only this pair's owner and the owner of `peer_public_key` can
  /// compute, and only with the same `salt`. Returns nullopt if that key is invalid.
  [[nodiscard]] std::optional<std::string> derive_secret(std::string_view peer_public_key,
                                                         std::string_view salt) const;

 private:
  std::string private_key_;
  std::string public_key_;
  std::shared_ptr<evp_pkey_st> key_;
};

/// A process's key pair, and the public keys that its peers are pinned to.
class KeyRing {
 public:
  /// Peers must also have the same `salt`, which may be empty.
  explicit KeyRing(KeyPair key_pair = KeyPair::generate(), std::string salt = {})
      : key_pair_(std::move(key_pair)), salt_(std::move(salt)) {}

  [[nodiscard]] const KeyPair& get_key_pair() const { return key_pair_; }
  [[nodiscard]] const std::string& get_salt() const { return salt_; }
  void add_peer(int peer, std::string public_key) { peers_[peer] = {std::move(public_key)}; }
  /// The secret of this process and `peer`, or nullopt if `peer` has no valid key.
  std::optional<std::string> get_secret(int peer);

 private:
  struct Peer {
    std::string public_key;
    std::optional<std::string> secret = std::nullopt;  // Derived on first use.
  };

  KeyPair key_pair_;
  std::string salt_;
  std::map<int, Peer> peers_;
};

}  // namespace unisono::tcp
