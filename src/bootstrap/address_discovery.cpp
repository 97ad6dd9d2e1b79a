#include "base/poll_until.hpp"
#include "base/text.hpp"
#include "bootstrap/store_discovery.hpp"
#include "bootstrap/torch_store_probe.hpp"

namespace unisono {
namespace {

// This host's addresses that `name` resolves to, other than loopback.
std::vector<std::string> find_external_addresses(const std::string& name) {
  std::vector<std::string> addresses;
  try {
    auto lookup = os::resolve_host(name);
    if (lookup.wait_for(Millis(5000)) == std::future_status::ready) addresses = lookup.get();
  } catch (const Error&) {
    // The name may resolve only on the other hosts.
  }
  const auto interfaces = os::list_interfaces();
  std::erase_if(addresses, [&](const std::string& host) {
    return os::is_loopback(host) || !std::ranges::contains(interfaces, host, &os::Interface::host);
  });
  return addresses;
}

}  // namespace

AddressDiscovery::AddressDiscovery(const Settings& settings, os::Address master, std::string secret,
                                   LauncherInfo launcher)
    : settings_(settings),
      master_(std::move(master)),
      launcher_(std::move(launcher)),
      target_{.secret = std::move(secret), .encryption = settings.encryption} {
  if (master_.port != 0) {
    ports_ = {master_.port};
    return;
  }
  const std::uint64_t hash = wire::mix(0, launcher_.job_id);
  target_.identity = static_cast<int>(hash >> 33);
  for (std::uint64_t i = 0; i < 4; ++i) {
    // Below the ephemeral range, and below PyTorch's 29400 and 29500.
    ports_.push_back(settings.ports.empty()
                         ? static_cast<std::uint16_t>(20'000 + wire::mix(hash, i) % 9000)
                         : settings.ports[(hash + i) % settings.ports.size()]);
  }
}

ListenHosts AddressDiscovery::select_listen_hosts(BootstrapDeadline& deadline) const {
  if (launcher_.is_single_host || normalize(master_.host) == "localhost") return {os::loopback};
  if (os::is_loopback(master_.host)) return {master_.host};
  // By default all interfaces, since a name may resolve to loopback on this host only.
  ListenHosts hosts = get_listen_hosts(settings_);
  if (settings_.interfaces.empty()) return hosts;
  // The other hosts dial the master's address, which is often not on the interface for data.
  const auto master_hosts = find_external_addresses(master_.host);
  for (const std::string& host : master_hosts) {
    if (!std::ranges::contains(hosts, host)) hosts.push_back(host);
  }
  if (master_hosts.empty()) {
    deadline.hint = format_text(
        "UNISONO_INTERFACE limits the store to {:n}; '{}' must lead to one of these on other hosts",
        hosts, master_.host);
  }
  return hosts;
}

Listener AddressDiscovery::listen_on_free_port(const ListenHosts& hosts) const {
  std::string message;
  StoreTarget target = target_;
  for (const std::uint16_t port : ports_) {
    try {
      return listen_exclusively(hosts, port);
    } catch (const Error& error) {
      message = format_text("{} {}; is another job using that port?", os::describe_process(),
                            error.what());
    }
    target.addresses = {get_connect_address({hosts.front(), port})};
    if (TorchStoreProbe probe;
        detects_torch_store && poll_until(deadline_after(2 * response_timeout), tick_interval,
                                          [&] { return probe.poll(target.addresses); }))
      throw TorchStoreRequiredError(probe.is_server_local_user());
    check_no_other_host(target, message, launcher_.world_id);
  }
  throw Error(ErrorKind::system, message);
}

ConnectedStore AddressDiscovery::start_server(BootstrapDeadline& deadline) const {
  const ListenHosts hosts = select_listen_hosts(deadline);
  StoreTarget target = host_store(format_text("{}:{}", hosts, ports_[0]), target_,
                                  launcher_.world_id, [&] { return listen_on_free_port(hosts); });
  return connect_store([&] { return target; }, deadline, local_client);
}

ConnectedStore AddressDiscovery::connect_client(BootstrapDeadline& deadline) const {
  HostResolver resolver(launcher_.is_single_host ? os::loopback : master_.host);
  TorchStoreProbe probe;
  const auto get_target = [&] {
    StoreTarget target = target_;
    for (const std::uint16_t port : ports_) {
      for (const auto& host : resolver.get_addresses(Millis(0)))
        target.addresses.push_back({host, port});
    }
    if (detects_torch_store && probe.poll(target.addresses))
      throw TorchStoreRequiredError(probe.is_server_local_user());
    target.is_guessed = master_.port == 0;
    target.awaited = resolver.describe_awaited();
    return target;
  };
  ConnectedStore connected = connect_store(get_target, deadline);
  check_same_job(connected, launcher_.world_id);
  return connected;
}

std::shared_ptr<KeyValueStore> KeyValueStore::connect(
    const std::string& host, std::uint16_t port, const std::string& secret, Millis timeout,
    const std::function<void()>& check_interrupt) {
  if (port == 0) throw_error(ErrorKind::invalid_argument, "a store's port cannot be 0");
  BootstrapDeadline deadline("a client", {.timeout = timeout, .check_interrupt = check_interrupt});
  return AddressDiscovery(Settings::from_environment(), {host, port}, secret)
      .connect_client(deadline)
      .store;
}

}  // namespace unisono
