// Selects a store from the program's arguments and the launcher's variables, and bootstraps on it.
#include "unisono/rendezvous.hpp"

#include "base/poll_until.hpp"
#include "base/text.hpp"
#include "bootstrap/bootstrap_all_gather.hpp"
#include "bootstrap/secret_agreement.hpp"
#include "bootstrap/store_discovery.hpp"
#include "bootstrap/torch_store_probe.hpp"
#include "bootstrap/unpaired_variables.hpp"
#include "config/url.hpp"
#include "store/control_keys.hpp"
#include "store/file_store.hpp"
#include "store/torch_store_client.hpp"

namespace unisono {
namespace {

constexpr std::uint16_t default_master_port = 29500;

// The detected launcher, with the rank and world size overridden by `arguments` or `url`.
LauncherInfo resolve_launcher(const Whereabouts& arguments, const Url& url) {
  const auto rank = arguments.rank ? arguments.rank : url.rank;
  const auto size = arguments.size ? arguments.size : url.size;
  LauncherInfo info;
  try {
    const bool is_size_known = size || (rank && Variables().has("WORLD_SIZE"));
    info = LauncherInfo::detect({}, is_size_known);
  } catch (const Error& error) {
    if (!rank || !size || error.kind() == ErrorKind::not_a_member) throw;
  }
  if (size && *size != info.size) {
    // The world size differs from the launcher's, so only its job ID and address still apply.
    std::optional<int> launcher_rank = info.rank;
    if (info.kind == LauncherInfo::Kind::none) {
      const std::string name = rank ? "" : find_rank_variable({});
      launcher_rank =
          name.empty() ? std::nullopt : Variables().get_integer(name.c_str(), 0, *size - 1);
    }
    if (!rank && !launcher_rank && *size > 1) {
      throw_error(
          ErrorKind::invalid_argument,
          "world_size is {}, but rank is not set; pass rank, add ?rank=R to the URL, or set RANK",
          *size);
    }
    info = {.reason = "the program set the world size",
            .rank = *size == 1 ? 0 : launcher_rank.value_or(0),
            .size = *size,
            .job_id = info.job_id,
            .master = info.master};
  } else if (info.kind == LauncherInfo::Kind::none && !size) {
    const auto world_size = Variables().get_integer("WORLD_SIZE", 1, INT32_MAX);
    if (world_size > 1) return resolve_launcher({.rank = rank, .size = world_size}, url);
  }
  if (rank && *rank != info.rank) {
    info.rank = *rank;
    info.local_rank.reset();
    info.world_id.clear();
  }
  check_rank_in_world(info.rank, info.size);
  return info;
}

bool is_torchrun_port(const LauncherInfo& info, std::uint16_t port) {
  return info.kind == LauncherInfo::Kind::torchrun && info.master.port == 0 &&
         Variables().get_integer("MASTER_PORT", 0, 65535) == port;
}

// Processes outside the launcher's job may be ranks of a group for which the program chose the
// address and the ranks, so what the launcher reports about its own ranks does not apply to it.
void detach_independent_group(LauncherInfo& info, const Whereabouts& arguments, const Url& url) {
  const bool has_explicit_ranks = arguments.rank || arguments.size || url.rank || url.size;
  // A script that overwrites WORLD_SIZE leaves UNISONO_WORLD_SIZE unchanged.
  const bool is_resized =
      info.kind == LauncherInfo::Kind::unisono_run &&
      Variables().get_integer("UNISONO_WORLD_SIZE", 1, INT32_MAX).value_or(info.size) != info.size;
  const bool is_other_address =
      url.scheme == Url::Scheme::tcp && !is_torchrun_port(info, url.address.port);
  if (!is_resized && !(is_other_address && has_explicit_ranks)) return;
  info.is_single_host = false;
  if (info.kind == LauncherInfo::Kind::unisono_run) info.kind = LauncherInfo::Kind::environment;
}

class RendezvousSession {
 public:
  RendezvousSession(Settings settings, LauncherInfo info, const Whereabouts& arguments,
                    const Options& options)
      : settings_(std::move(settings)),
        launcher_(std::move(info)),
        metadata_(arguments.note),
        replaces_torch_(arguments.replaces_torch_rendezvous),
        deadline_(format_text("rank {}", launcher_.rank), options) {
    deadline_.hint = launcher_.timeout_hint;
  }

  Rendezvous run(Url url) {
    const bool is_launcher_world = launcher_.kind == LauncherInfo::Kind::unisono_run;
    if (url.scheme == Url::Scheme::env && !settings_.store.empty() && !is_launcher_world)
      url = Url::parse(settings_.store);
    const bool is_tcp = url.scheme == Url::Scheme::tcp;
    os::Address master = launcher_.master;
    const os::Address address = is_tcp ? url.address : master;
    if (launcher_.size == 1) {
      if (!launcher_.warning.empty()) log_message(launcher_.warning);
      Rendezvous result = make_result(KeyValueStore::in_memory(), "memory", {metadata_});
      if (url.scheme != Url::Scheme::file) result.torch_store_url = get_torch_store_url(address);
      return result;
    }
    if (url.scheme == Url::Scheme::file) return run_on_file_store(url.path);
    if (is_launcher_world || is_launcher_address(address))
      return run_on_launcher_store(address.port);
    if (is_tcp && !is_torchrun_port(launcher_, address.port)) {
      torch_ranks_ = select_torch_ranks();
      return run_at_address(address, get_user_secret(settings_));
    }
    if (!launcher_.job_id.empty() && (launcher_.is_single_host || master.host.empty())) {
      Rendezvous result = run_with_file_discovery();
      result.torch_store_url = get_torch_store_url(master);
      return result;
    }
    if (master.port == 0 && launcher_.job_id.empty()) master.port = default_master_port;
    if (launcher_.is_single_host || !master.host.empty())
      return run_at_address(master, get_store_secret());
    throw_error(ErrorKind::invalid_argument,
                "this is rank {} of {} ({}), but the rendezvous address is not set; set "
                "MASTER_ADDR to the address of rank 0's host, and MASTER_PORT to a free port there",
                launcher_.rank, launcher_.size, launcher_.reason);
  }

 private:
  // A TCPStore client cannot authenticate, and makes the group use Gloo, which does not encrypt.
  [[nodiscard]] TorchRanks select_torch_ranks() const {
    if (!replaces_torch_ || has_user_token(settings_) || settings_.encryption == Encryption::all)
      return TorchRanks::none;
    return settings_.encryption == Encryption::none ? TorchRanks::all : TorchRanks::local_user;
  }

  // Under torchrun, the agent's store lets hosts without a common secret agree on one. That store
  // starts before the ranks, so if it refuses, the script has changed MASTER_PORT.
  [[nodiscard]] std::string get_store_secret() const {
    const auto port = launcher_.kind == LauncherInfo::Kind::torchrun && launcher_.master.port == 0
                          ? Variables().get_integer("MASTER_PORT", 0, 65535).value_or(0)
                          : 0;
    if (port == 0) return get_user_secret(settings_);
    BootstrapDeadline deadline = deadline_;
    const auto store = TorchStoreClient::connect(
        {launcher_.master.host, static_cast<std::uint16_t>(port)}, deadline);
    return store ? agree_on_secret(*store, launcher_.rank, launcher_.size, settings_, deadline)
                 : get_user_secret(settings_);
  }

  [[nodiscard]] bool is_launcher_address(const os::Address& address) const {
    const auto& store = settings_.launcher_store;
    if (!store || store->port != address.port) return false;
    if (address.host == launcher_.master.host) return true;
    HostResolver resolver(address.host);
    return std::ranges::contains(resolver.get_addresses(Millis(5000)), store->host);
  }

  // Empty if the address is incomplete, or a launcher serves TCPStore clients there.
  [[nodiscard]] std::string get_torch_store_url(const os::Address& address) const {
    if (!replaces_torch_ || address.host.empty() || address.port == 0) return {};
    if (is_launcher_address(address) || is_torchrun_port(launcher_, address.port)) return {};
    return "tcp://" + address.to_string();
  }

  Rendezvous run_on_file_store(const std::string& path) {
    const auto file = os::to_path(path);
    if (path.size() > 1 && path[1] == ':' && !file.is_absolute()) {
      throw_error(ErrorKind::invalid_argument,
                  "{} is on a Windows drive, which this system does not have", path);
    }
    return run_all_gather(open_transient_file_store(file), "the file " + path);
  }

  // Without the launcher each port would be a separate store, so each port has its own prefix.
  Rendezvous run_on_launcher_store(std::uint16_t port) {
    StoreTarget target{{*settings_.launcher_store}, settings_.token, 0, settings_.encryption};
    auto store = connect_store([&] { return target; }, deadline_).store;
    store = KeyValueStore::prefixed(store, format_text("{}/", port));
    return run_all_gather(store, "the launcher's store");
  }

  Rendezvous run_at_address(const os::Address& master, std::string secret) {
    AddressDiscovery discovery(settings_, master, std::move(secret), launcher_);
    serves_torch_clients_ = replaces_torch_ && master.port != 0;
    discovery.detects_torch_store = serves_torch_clients_;
    try {
      return run_with_discovery(discovery, "");
    } catch (const TorchStoreRequiredError& error) {
      if (!serves_torch_clients_) throw;
      const os::Address address{master.host.empty() ? os::loopback : master.host, master.port};
      Rendezvous result = make_result(nullptr, "the TCPStore at " + address.to_string(), {});
      result.torch_store_url = "tcp://" + address.to_string();
      result.is_torch_store_trusted = error.is_trusted || select_torch_ranks() == TorchRanks::all;
      return result;
    }
  }

  Rendezvous run_with_file_discovery() {
    if (!launcher_.is_single_host) {
      deadline_.hint =
          "If the hosts do not share a home directory, set MASTER_ADDR to the address of "
          "rank 0's host, and UNISONO_TOKEN to the same long random text on all ranks";
      deadline_.shorten_warning_delay();
    }
    return run_with_discovery(FileDiscovery(settings_, launcher_),
                              launcher_.is_single_host ? "" : ", found through the home directory");
  }

  Rendezvous run_with_discovery(const StoreDiscovery& discovery, const std::string& suffix) {
    Rendezvous result;
    const auto bootstrap = [&](const ConnectedStore& connected, bool is_host) {
      if (is_host && serves_torch_clients_)
        connected.store->set(control_keys::torch_hosts, control_keys::any_host);
      const std::string address = connected.address.to_string();
      result = run_all_gather(connected.store, "rank 0's store at " + address + suffix);
    };
    connect_with_retry(discovery, [&] { return launcher_.rank == 0; }, deadline_, bootstrap);
    return result;
  }

  Rendezvous run_all_gather(const std::shared_ptr<KeyValueStore>& store, std::string description) {
    std::uint64_t host_hash = wire::mix(0, os::get_host_name());
    for (const auto& entry : os::list_interfaces()) host_hash = wire::mix(host_hash, entry.host);
    const std::string host_id = wire::Writer().write_integer(host_hash).take_data();
    const auto [run_store, payloads] = run_bootstrap_all_gather(
        store, launcher_.rank, launcher_.size, deadline_, host_id + metadata_, torch_ranks_);
    Rendezvous result = make_result(run_store, std::move(description), {});
    result.local_size = 0;
    for (int rank = 0; rank < launcher_.size; ++rank) {
      if (rank == launcher_.rank) result.local_rank = result.local_size;
      if (launcher_.is_single_host || payloads[rank].starts_with(host_id)) ++result.local_size;
      result.notes.push_back(payloads[rank].substr(host_id.size()));
    }
    result.local_rank = launcher_.local_rank.value_or(result.local_rank);
    result.local_size = std::max(result.local_size, result.local_rank + 1);
    return result;
  }

  [[nodiscard]] Rendezvous make_result(std::shared_ptr<KeyValueStore> store,
                                       std::string description,
                                       std::vector<std::string> notes) const {
    return {.rank = launcher_.rank,
            .size = launcher_.size,
            .launcher = launcher_.launcher,
            .reason = launcher_.reason,
            .place = std::move(description),
            .store = std::move(store),
            .notes = std::move(notes)};
  }

  const Settings settings_;
  const LauncherInfo launcher_;
  const std::string metadata_;
  const bool replaces_torch_;
  bool serves_torch_clients_ = false;
  TorchRanks torch_ranks_ = TorchRanks::none;
  BootstrapDeadline deadline_;
};

}  // namespace

Rendezvous Rendezvous::join(const Whereabouts& whereabouts, const Options& options) {
  const Url url = Url::parse(whereabouts.url);
  LauncherInfo info = resolve_launcher(whereabouts, url);
  detach_independent_group(info, whereabouts, url);
  return RendezvousSession(Settings::from_environment(), std::move(info), whereabouts, options)
      .run(url);
}

bool Rendezvous::serve_torch_clients(std::uint16_t port) {
  const auto target = find_hosted_store(port);
  if (!target) return false;
  BootstrapDeadline deadline("a client", {});
  connect_store([&] { return *target; }, deadline, local_client)
      .store->set(control_keys::torch_hosts, control_keys::any_host);
  return true;
}

void Rendezvous::linger(Millis timeout, const std::function<void()>& check_interrupt) {
  poll_until(deadline_after(timeout), Millis(2), [&] {
    if (!has_remote_store_clients()) return true;
    if (check_interrupt) check_interrupt();
    return false;
  });
}

}  // namespace unisono
