#include "api/peer_info.hpp"

#include <nlohmann/json.hpp>
#include <ranges>

#include "base/text.hpp"

namespace unisono {
namespace os {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CpuQuota, cgroup_id, millicores)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Interface, name, host, prefix_bits)
}  // namespace os
namespace tcp {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(HostAddresses, identity, advertised)
}  // namespace tcp
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CpuLimits, cores, quotas)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PeerInfo, nonce, launcher_rank, process_id, host_name,
                                   cpu_limits, addresses, encryption, requires_secret)

// The all-gather rejects another wire::version before any payload is decoded.
std::vector<PeerInfo> exchange_peer_infos(BootstrapAllGather& all_gather, PeerInfo local_info,
                                          const Settings& settings) {
  const auto payloads = all_gather.exchange([&] {
    local_info.nonce = os::generate_random_number();
    local_info.process_id = os::get_process_id();
    local_info.host_name = os::get_host_name();
    local_info.cpu_limits = {os::list_usable_cores(), os::read_cpu_quotas()};
    local_info.addresses = get_local_addresses(settings);
    local_info.encryption = settings.encryption;
    nlohmann::json object = local_info;
    object["public_key"] = nlohmann::json::binary(
        std::ranges::to<std::vector<std::uint8_t>>(local_info.public_key));  // It is not UTF-8.
    const auto bytes = nlohmann::json::to_cbor(object);
    return std::string(bytes.begin(), bytes.end());
  });
  std::vector<PeerInfo> infos;
  for (const std::string& payload : payloads) {
    try {
      const auto object = nlohmann::json::from_cbor(payload);
      object.get_to(infos.emplace_back());
      infos.back().public_key = std::ranges::to<std::string>(object.at("public_key").get_binary());
    } catch (const nlohmann::json::exception& error) {
      throw_error(ErrorKind::system, "received a malformed message: {}", error.what());
    }
    if (infos.back().encryption == infos[0].encryption) continue;
    throw_error(ErrorKind::mismatch,
                "cannot initialize the group: UNISONO_ENCRYPT is {} on rank 0, but {} on rank {}; "
                "give it the same value on all ranks",
                describe_encryption(infos[0].encryption),
                describe_encryption(infos.back().encryption), infos.size() - 1);
  }
  return infos;
}

}  // namespace unisono
