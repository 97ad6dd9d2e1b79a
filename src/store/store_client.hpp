// The TCP store's client. The server's address may not be known or reachable at first.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "net/handshake.hpp"
#include "os/backoff.hpp"
#include "store/bootstrap_deadline.hpp"
#include "unisono/store.hpp"

namespace unisono {

struct StoreTarget {
  bool operator==(const StoreTarget&) const = default;
  [[nodiscard]] tcp::Credentials get_credentials(int local_identity) const {
    const auto get_secret = [value = secret](int /*identity*/) { return value; };
    return {tcp::Purpose::store, get_secret, local_identity, encryption};
  }

  std::vector<os::Address> addresses = {};
  std::string secret = {};
  /// The server's expected handshake identity, which distinguishes jobs.
  int identity = 0;
  Encryption encryption = Encryption::remote;
  /// If true, another program's server at one of `addresses` is not an error.
  bool is_guessed = false;
  /// For messages while `addresses` is empty: what the client is waiting for.
  std::string awaited = {};
};

/// Client and server yield for this long before they block, since the next message usually arrives
/// in less time than a wake-up takes.
inline constexpr Backoff::Limits store_backoff{std::chrono::microseconds(0),
                                               std::chrono::microseconds(50)};

/// The handshake identities of clients. A server lingers only for remote clients.
inline constexpr int remote_client = 0;
inline constexpr int local_client = 1;

/// A reply is a ReplyKind, a 32-bit length, and the value or the error message.
enum class ReplyKind : std::uint8_t { nothing, value, error };

struct ConnectedStore {
  std::shared_ptr<KeyValueStore> store;
  os::Address address;
};

/// Calls `get_target` repeatedly until one of its addresses completes the handshake.
ConnectedStore connect_store(const std::function<StoreTarget()>& get_target,
                             BootstrapDeadline& deadline, int identity = remote_client);

}  // namespace unisono
