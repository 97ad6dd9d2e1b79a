// The network addresses that a process publishes in a store, and its listening socket.
#pragma once

#include "base/wire.hpp"
#include "config/settings.hpp"
#include "net/listener.hpp"
#include "net/routes.hpp"

namespace unisono {

inline tcp::HostAddresses get_local_addresses(const Settings& settings) {
  tcp::HostAddresses addresses{{}, settings.get_advertised_interfaces()};
  for (const auto& entry : os::list_interfaces()) {
    if (!os::is_loopback(entry.host)) addresses.identity.push_back(entry.host);
  }
  // Hosts behind different routers may have the same private addresses.
  if (!settings.address.empty()) addresses.identity.push_back(settings.address);
  return addresses;
}

inline std::string encode_addresses(const tcp::HostAddresses& addresses) {
  wire::Writer writer;
  writer.write_integer(static_cast<std::uint32_t>(addresses.identity.size()));
  for (const auto& address : addresses.identity) writer.write_string(address);
  for (const auto& entry : addresses.advertised)
    writer.write_string(entry.name)
        .write_string(entry.host)
        .write_integer<std::int32_t>(entry.prefix_bits);
  return writer.take_data();
}

inline tcp::HostAddresses decode_addresses(std::string_view data) {
  wire::Reader reader(data);
  tcp::HostAddresses addresses;
  for (auto count = reader.read_integer<std::uint32_t>(); count > 0; --count)
    addresses.identity.emplace_back(reader.read_string());
  while (!reader.empty()) {
    addresses.advertised.push_back({std::string(reader.read_string()),
                                    std::string(reader.read_string()),
                                    reader.read_integer<std::int32_t>()});
  }
  return addresses;
}

/// Listens on loopback and, if `has_remote_peers`, on the selected interfaces.
inline Listener open_listener(bool has_remote_peers, const Settings& settings) {
  if (!has_remote_peers) return Listener::open({os::loopback});
  const auto selected = settings.get_selected_interfaces();
  const bool is_limited =
      !settings.interfaces.empty() ||
      (settings.address.empty() && selected.size() < os::list_interfaces().size());
  return Listener::open(is_limited ? get_listen_hosts(selected) : ListenHosts{""}, settings.ports);
}

}  // namespace unisono
