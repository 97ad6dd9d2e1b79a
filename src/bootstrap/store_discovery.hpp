// How rank 0 starts a TCP store, and how the other ranks find it.
#pragma once

#include <filesystem>

#include "bootstrap/launcher_info.hpp"
#include "config/credentials.hpp"
#include "net/host_resolver.hpp"
#include "net/listener.hpp"
#include "store/store_client.hpp"

namespace unisono {

class StoreDiscovery {
 public:
  virtual ~StoreDiscovery() = default;
  /// The server runs until the process exits, and later calls reuse it.
  virtual ConnectedStore start_server(BootstrapDeadline& deadline) const = 0;
  virtual ConnectedStore connect_client(BootstrapDeadline& deadline) const = 0;

 protected:
  /// Returns the target of this process's server named `name`. If there is none, starts one on the
  /// result of `listen`, with the credentials in `target`.
  static StoreTarget host_store(const std::string& name, StoreTarget target,
                                const std::string& job_id, const std::function<Listener()>& listen);
  /// Throws, and warns the server, if its job ID differs from `world_id` and neither is empty.
  static void check_same_job(const ConnectedStore& connected, const std::string& world_id);
  /// Throws `message`, for connect_with_retry() to report, if this job has a server at `target`.
  static void check_no_other_host(const StoreTarget& target, const std::string& message,
                                  const std::string& world_id = {});
};

/// Whether another process is connected to one of this process's servers.
bool has_remote_store_clients();
/// How to reach this process's server on `port`, or nullopt if it has none there.
std::optional<StoreTarget> find_hosted_store(std::uint16_t port);

/// Starts the server if `should_host` returns true, or else connects to it, then calls `bootstrap`.
/// A client that loses the previous run's store reconnects, but one that loses its own job's store
/// throws. A host that finds another host's server reports the conflict there, and throws.
void connect_with_retry(const StoreDiscovery& discovery, const std::function<bool()>& should_host,
                        BootstrapDeadline& deadline,
                        const std::function<void(const ConnectedStore&, bool is_host)>& bootstrap);

/// A store on a known host. If `master.port` is 0, both sides derive four ports from the job ID.
class AddressDiscovery final : public StoreDiscovery {
 public:
  /// `master.host` may be a name.
  AddressDiscovery(const Settings& settings, os::Address master, std::string secret,
                   LauncherInfo launcher = {});

  ConnectedStore start_server(BootstrapDeadline& deadline) const override;
  ConnectedStore connect_client(BootstrapDeadline& deadline) const override;

  /// If true, both throw TorchStoreRequiredError when PyTorch's own server is at the address.
  bool detects_torch_store = false;

 private:
  [[nodiscard]] ListenHosts select_listen_hosts(BootstrapDeadline& deadline) const;
  [[nodiscard]] Listener listen_on_free_port(const ListenHosts& hosts) const;

  Settings settings_;
  os::Address master_;
  LauncherInfo launcher_;
  StoreTarget target_;  // Without addresses.
  std::vector<std::uint16_t> ports_;
};

/// Rank 0 writes the store's addresses and secret to a private file, until this object is
/// destroyed. The file is in the temporary directory for a single host, or else in the home
/// directory.
class FileDiscovery final : public StoreDiscovery {
 public:
  FileDiscovery(Settings settings, const LauncherInfo& launcher);
  FileDiscovery(const FileDiscovery&) = delete;
  FileDiscovery& operator=(const FileDiscovery&) = delete;
  ~FileDiscovery() override;

  ConnectedStore start_server(BootstrapDeadline& deadline) const override;
  ConnectedStore connect_client(BootstrapDeadline& deadline) const override;

 private:
  [[nodiscard]] StoreTarget read_target() const;

  Settings settings_;
  bool is_single_host_;
  std::filesystem::path path_;
  mutable bool is_published_ = false;
};

}  // namespace unisono
