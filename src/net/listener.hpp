// Listening on one port of several addresses.
#pragma once

#include <functional>

#include "config/settings.hpp"
#include "os/socket.hpp"

namespace unisono {

/// The local addresses to listen on. The first is the one at which this host reaches the listener.
/// An empty address means all interfaces.
using ListenHosts = std::vector<std::string>;

/// Loopback and the addresses of UNISONO_INTERFACE, or `fallback_host` if that is unset.
ListenHosts get_listen_hosts(const Settings& settings, const std::string& fallback_host = {});
/// Loopback and the addresses of `interfaces`.
ListenHosts get_listen_hosts(const std::vector<os::Interface>& interfaces);

struct Listener {
  /// Listens on the first of `ports` that is free on all `hosts`, or on an ephemeral port if
  /// `ports` is empty.
  static Listener open(const ListenHosts& hosts, const std::vector<std::uint16_t>& ports = {});

  [[nodiscard]] std::uint16_t get_port() const { return sockets.front().get_port(); }

  std::vector<os::Socket> sockets;
};

using ListenFunction =
    std::function<Listener(const ListenHosts&, const std::vector<std::uint16_t>&)>;

/// Throws if `port` is in use. On macOS and Windows, bind() allows a loopback listener beside a
/// wildcard one, and the more specific listener then receives the other's connections.
Listener listen_exclusively(const ListenHosts& hosts, std::uint16_t port,
                            const ListenFunction& listen = Listener::open);

/// The address at which this host reaches a listener that is bound to `bound_address`.
os::Address get_connect_address(os::Address bound_address);

}  // namespace unisono
