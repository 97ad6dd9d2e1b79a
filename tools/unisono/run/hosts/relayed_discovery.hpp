// Node 0's store, at a free port and the addresses that the coordinator relays to the other agents.
// The hosts' names need not resolve on each other, so they may be aliases in ssh's configuration.
#pragma once

#include "bootstrap/host_addresses.hpp"
#include "bootstrap/store_discovery.hpp"

namespace unisono::cli {

class RelayedDiscovery final : public StoreDiscovery {
 public:
  explicit RelayedDiscovery(Settings settings)
      : settings_(std::move(settings)),
        target_{.secret = settings_.token, .encryption = settings_.encryption} {}

  /// For node 0. Returns the argument of the other nodes' set_location(). `port` may be 0.
  std::string listen(std::uint16_t port) {
    const ListenHosts hosts = get_listen_hosts(settings_);
    listener_ =
        port != 0 ? listen_exclusively(hosts, port) : Listener::open(hosts, settings_.ports);
    return wire::Writer()
        .write_integer(listener_.get_port())
        .write_string(encode_addresses(get_local_addresses(settings_)))
        .take_data();
  }

  void set_location(std::string_view location) {
    wire::Reader reader(location);
    const auto port = reader.read_integer<std::uint16_t>();
    const tcp::HostAddresses addresses = decode_addresses(reader.read_string());
    target_.addresses = tcp::find_routes(get_local_addresses(settings_), addresses, port).addresses;
    target_.is_guessed = true;
  }

  ConnectedStore start_server(BootstrapDeadline& deadline) const override {
    StoreTarget target = host_store("agent", target_, "", [&] { return std::move(listener_); });
    return connect_store([&] { return target; }, deadline, local_client);
  }

  ConnectedStore connect_client(BootstrapDeadline& deadline) const override {
    return connect_store([&] { return target_; }, deadline);
  }

 private:
  Settings settings_;
  StoreTarget target_;
  mutable Listener listener_;  // Until start_server().
};

}  // namespace unisono::cli
