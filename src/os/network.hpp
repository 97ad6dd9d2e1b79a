// Addresses, interfaces and name resolution. Only resolve_host() sends packets.
#pragma once

#include <cstdint>
#include <future>
#include <optional>
#include <string>
#include <vector>

namespace unisono::os {

struct Address {
  std::string host;  // Numeric: IPv4 or IPv6.
  std::uint16_t port = 0;

  bool operator==(const Address&) const = default;
  [[nodiscard]] std::string to_string() const;
};

inline constexpr const char* loopback = "127.0.0.1";

inline bool is_ipv6(const std::string& host) { return host.contains(':'); }
inline bool is_loopback(const std::string& host) {
  return host.starts_with("127.") || host == "::1";
}

/// The 4 or 16 bytes of a numeric address, or nullopt if `host` is not one.
std::optional<std::string> parse_address(const std::string& host);
/// Whether two numeric addresses of one family have the same first `prefix_bits` bits.
bool is_same_subnet(const std::string& a, const std::string& b, int prefix_bits);

/// One address of an interface that is up.
struct Interface {
  std::string name;
  std::string host;
  int prefix_bits = 0;
};

/// Sorted by address, IPv4 first. Omits IPv6 link-local addresses, which need the peer's scope ID.
std::vector<Interface> list_interfaces();

/// Resolves `name` on a detached thread, since getaddrinfo cannot be cancelled. The future holds
/// numeric addresses, IPv4 first, or an Error. Destroying it does not block.
std::future<std::vector<std::string>> resolve_host(const std::string& name);

}  // namespace unisono::os
