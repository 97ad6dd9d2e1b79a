#include "net/listener.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace unisono {
namespace {

// The kernel completes a local connection immediately, but Windows reports a refusal after 2 s.
constexpr Millis probe_timeout{100};
// The ephemeral port of the first address may be in use on another.
constexpr std::size_t ephemeral_attempt_count = 16;

bool has_listener(const os::Address& address) {
  const os::Socket probe = os::Socket::connect(address);
  if (probe.get_status() != 0 || !probe.wait(os::Interest::write, probe_timeout) ||
      probe.get_status() != 0)
    return false;
  // A socket can connect to itself on a free ephemeral port. TIME_WAIT would then block bind().
  if (probe.get_local_address() != address) return true;
  probe.reset_on_close();
  return false;
}

Listener listen_on_port(const ListenHosts& hosts, std::uint16_t port) {
  Listener listener;
  for (const std::string& host : hosts) {
    listener.sockets.push_back(os::Socket::listen({host, port}));
    port = listener.get_port();
  }
  return listener;
}

}  // namespace

ListenHosts get_listen_hosts(const Settings& settings, const std::string& fallback_host) {
  if (settings.interfaces.empty()) return {fallback_host};
  return get_listen_hosts(settings.get_selected_interfaces());
}

ListenHosts get_listen_hosts(const std::vector<os::Interface>& interfaces) {
  ListenHosts hosts{os::loopback};
  for (const os::Interface& entry : interfaces) {
    if (!std::ranges::contains(hosts, entry.host)) hosts.push_back(entry.host);
  }
  return hosts;
}

Listener Listener::open(const ListenHosts& hosts, const std::vector<std::uint16_t>& ports) {
  const auto candidates =
      ports.empty() ? std::vector<std::uint16_t>(ephemeral_attempt_count) : ports;
  for (const std::uint16_t port : std::span(candidates).first(candidates.size() - 1)) {
    try {
      return listen_on_port(hosts, port);
    } catch (const Error&) {
      // Only the last port's error is reported.
    }
  }
  return listen_on_port(hosts, candidates.back());
}

Listener listen_exclusively(const ListenHosts& hosts, std::uint16_t port,
                            const ListenFunction& listen) {
  if (port == 0) return listen(hosts, {});
  if (const os::Address address = get_connect_address({hosts.front(), port});
      has_listener(address)) {
    throw_error(ErrorKind::system, "cannot listen on {}: address already in use",
                address.to_string());
  }
  return listen(hosts, {port});
}

os::Address get_connect_address(os::Address bound_address) {
  std::string& host = bound_address.host;
  if (host.empty() || host == "::" || host == "0.0.0.0") host = os::loopback;
  return bound_address;
}

}  // namespace unisono
