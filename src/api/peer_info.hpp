// What each rank publishes in the first bootstrap exchange.
#pragma once

#include "bootstrap/bootstrap_all_gather.hpp"
#include "bootstrap/cpu_limits.hpp"
#include "bootstrap/host_addresses.hpp"

namespace unisono {

struct PeerInfo {
  std::string public_key;
  std::uint64_t nonce = 0;  // Rank 0's is the job's id.
  int launcher_rank = -1;
  int process_id = 0;
  std::string host_name;
  CpuLimits cpu_limits;
  tcp::HostAddresses addresses;
  Encryption encryption = Encryption::remote;
  bool requires_secret = false;  // Its peers must have get_user_secret(), not only published keys.
};

/// Completes `local_info` with this host's properties, and returns every rank's PeerInfo. Throws if
/// the ranks' settings are incompatible.
std::vector<PeerInfo> exchange_peer_infos(BootstrapAllGather& all_gather, PeerInfo local_info,
                                          const Settings& settings);

}  // namespace unisono
