#include "bootstrap/store_discovery.hpp"

#include <mutex>

#include "base/text.hpp"
#include "bootstrap/bootstrap_all_gather.hpp"
#include "store/control_keys.hpp"
#include "store/store_server.hpp"

namespace unisono {
namespace {

/// Another process with the same secret and identity already hosts `store`.
struct DuplicateHostError : Error {
  DuplicateHostError(const std::string& message, std::shared_ptr<KeyValueStore> existing_store)
      : Error(ErrorKind::system, message), store(std::move(existing_store)) {}

  std::shared_ptr<KeyValueStore> store;
};

struct HostedStore {
  std::string name;
  StoreTarget target;
  std::unique_ptr<StoreService> service;
};

using HostedStores = std::pair<std::mutex, std::vector<HostedStore>>;

// Never destroyed. A restarted rank may connect while rank 0 is still in the previous run.
HostedStores& get_hosted_stores() {
  static auto* const stores = new HostedStores;
  return *stores;
}

}  // namespace

StoreTarget StoreDiscovery::host_store(const std::string& name, StoreTarget target,
                                       const std::string& job_id,
                                       const std::function<Listener()>& listen) {
  auto& [mutex, entries] = get_hosted_stores();
  const std::lock_guard lock(mutex);
  for (const HostedStore& entry : entries) {
    if (entry.name == name && !entry.service->is_forked())
      return {entry.target.addresses, entry.target.secret, entry.target.identity,
              target.encryption};
  }
  auto service = std::make_unique<StoreService>(listen(), target, job_id);
  target.addresses = {service->get_local_address()};
  entries.push_back({name, target, std::move(service)});
  return target;
}

bool has_remote_store_clients() {
  auto& [mutex, entries] = get_hosted_stores();
  const std::lock_guard lock(mutex);
  return std::ranges::any_of(entries, [](const HostedStore& entry) {
    return !entry.service->is_forked() && entry.service->get_remote_client_count() != 0;
  });
}

std::optional<StoreTarget> find_hosted_store(std::uint16_t port) {
  auto& [mutex, entries] = get_hosted_stores();
  const std::lock_guard lock(mutex);
  for (const HostedStore& entry : entries) {
    if (entry.target.addresses[0].port == port && !entry.service->is_forked()) return entry.target;
  }
  return std::nullopt;
}

void StoreDiscovery::check_same_job(const ConnectedStore& connected, const std::string& world_id) {
  if (world_id.empty()) return;
  const std::string host_id = connected.store->get(control_keys::job_id, Millis(0)).value_or("");
  if (host_id.empty() || host_id == world_id) return;
  const std::string message = format_text(
      "{} cannot use the store at {}: another job uses that port; give each job its own port",
      os::describe_process(), connected.address.to_string());
  connected.store->set(control_keys::warning, message);
  throw Error(ErrorKind::system, message);
}

void StoreDiscovery::check_no_other_host(const StoreTarget& target, const std::string& message,
                                         const std::string& world_id) {
  BootstrapDeadline deadline("a host", {.timeout = Millis(2000)});
  ConnectedStore connected;
  try {
    connected = connect_store([&] { return StoreTarget(target); }, deadline);
    check_same_job(connected, world_id);
  } catch (const Error&) {
    return;
  }
  throw DuplicateHostError(message, connected.store);
}

void connect_with_retry(const StoreDiscovery& discovery, const std::function<bool()>& should_host,
                        BootstrapDeadline& deadline,
                        const std::function<void(const ConnectedStore&, bool is_host)>& bootstrap) {
  while (true) {
    const bool is_host = should_host();
    try {
      return bootstrap(
          is_host ? discovery.start_server(deadline) : discovery.connect_client(deadline), is_host);
    } catch (const DuplicateHostError& error) {
      std::string conflict;
      try {
        conflict = BootstrapAllGather::report_duplicate_host(*error.store, deadline);
      } catch (const Error& store_error) {
        conflict = store_error.what();
      }
      throw_error(ErrorKind::system, "{} ({})", error.what(), conflict);
    } catch (const Error& error) {
      if (is_host || error.kind() != ErrorKind::peer_lost) throw;
      if (deadline.is_participating) {
        throw_error(ErrorKind::peer_lost, "{}{} {}", bootstrap_error_prefix, os::describe_process(),
                    error.what());
      }
    }
  }
}

}  // namespace unisono
