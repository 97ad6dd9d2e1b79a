// The UNISONO_* variables. Each public entry point parses them once and passes the Settings down.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "os/network.hpp"
#include "os/system.hpp"
#include "unisono/options.hpp"

namespace unisono {

/// The environment, or a test double. Values are trimmed, and an empty value counts as unset.
struct Variables {
  [[nodiscard]] std::string get_string(const char* name) const;
  [[nodiscard]] bool has(const char* name) const { return !get_string(name).empty(); }
  /// Throws unless the variable is unset or an integer in [min_value, max_value].
  [[nodiscard]] std::optional<int> get_integer(const char* name, int min_value,
                                               int max_value) const;
  /// Whether the value is 1, true, yes or on, in any letter case. For other programs' variables.
  [[nodiscard]] bool is_true(const char* name) const;
  /// Like is_true(), but throws unless a false value is unset, 0, false, no or off.
  [[nodiscard]] bool get_boolean(const char* name) const;

  std::function<std::optional<std::string>(const char*)> get_value = os::get_environment_variable;
};

/// Which TCP connections use TLS. The values are part of the bootstrap protocol.
enum class Encryption : std::uint8_t {
  none,    // UNISONO_ENCRYPT=0
  all,     // UNISONO_ENCRYPT=1
  remote,  // The default: all except those over loopback.
};

/// The value of UNISONO_ENCRYPT for messages: "0", "1" or "unset".
std::string_view describe_encryption(Encryption encryption);

/// The most TCP connections that carry the large payloads of one link.
inline constexpr int max_stream_count = 8;

struct Settings {
  /// Throws an error that names the variable if a value is invalid.
  static Settings from_environment(const Variables& variables = {});

  /// The interfaces that `interfaces` or `suggested_interfaces` selects. Throws if none matches.
  [[nodiscard]] std::vector<os::Interface> get_selected_interfaces() const;
  /// The addresses that a rank advertises to other hosts: `address`, or the selected interfaces'.
  [[nodiscard]] std::vector<os::Interface> get_advertised_interfaces() const;

  TransportChoice transport = TransportChoice::automatic;  // UNISONO_TRANSPORT
  std::string interfaces;                                  // UNISONO_INTERFACE
  /// GLOO_SOCKET_IFNAME or SM_NETWORK_INTERFACE_NAME. Ignored if it matches no external interface.
  std::string suggested_interfaces;
  std::string address;                         // UNISONO_ADDRESS
  std::vector<std::uint16_t> ports;            // UNISONO_PORTS
  std::string store;                           // UNISONO_STORE
  std::string token;                           // UNISONO_TOKEN
  Encryption encryption = Encryption::remote;  // UNISONO_ENCRYPT
  std::optional<int> stream_count;             // UNISONO_STREAMS
  std::string trace;                           // UNISONO_TRACE
  /// UNISONO_LAUNCHER, which `unisono run` sets for its ranks.
  std::optional<os::Address> launcher_store;
};

}  // namespace unisono
