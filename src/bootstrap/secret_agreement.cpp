#include "bootstrap/secret_agreement.hpp"

#include "bootstrap/bootstrap_all_gather.hpp"
#include "config/credentials.hpp"
#include "net/crypto.hpp"

namespace unisono {
namespace {

// Encrypts or decrypts. The pad is used once, since `keys` is new.
std::string apply_pad(std::string text, const tcp::KeyPair& keys, std::string_view peer_key) {
  const auto pad = keys.derive_secret(peer_key, "store secret");
  if (!pad || pad->size() != text.size())
    throw_error(ErrorKind::system, "the launcher's store has a malformed key");
  std::ranges::transform(text, *pad, text.begin(), std::bit_xor<char>());
  return text;
}

}  // namespace

std::string agree_on_secret(Store& store, int rank, int size, const Settings& settings,
                            BootstrapDeadline& deadline) {
  // A later initialization in this process reuses the store's server, and so its secret.
  static const std::string hosted_secret = os::generate_random_bytes(tcp::hmac_bytes);
  const auto keys = tcp::KeyPair::generate();
  const bool has_token = has_user_token(settings);
  BootstrapAllGather all_gather(store, rank, size, deadline);
  const auto public_keys =
      all_gather.exchange([&] { return has_token ? std::string() : keys.get_public_key(); });
  if (has_token || std::ranges::any_of(public_keys, &std::string::empty))
    return get_user_secret(settings);

  const auto payloads = all_gather.exchange([&] {
    std::string ciphertexts;
    for (int peer = 0; rank == 0 && peer < size; ++peer)
      ciphertexts += apply_pad(hosted_secret, keys, public_keys[peer]);
    return ciphertexts;
  });
  const ConstBytes ciphertext = slice(
      to_bytes(payloads[0]), static_cast<std::size_t>(rank) * tcp::hmac_bytes, tcp::hmac_bytes);
  return apply_pad(std::string(to_string_view(ciphertext)), keys, public_keys[0]);
}

}  // namespace unisono
