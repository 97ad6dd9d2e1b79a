#include "net/routes.hpp"

#include <algorithm>
#include <set>

namespace unisono::tcp {

Routes find_routes(const HostAddresses& local, const HostAddresses& remote, std::uint16_t port) {
  if (local.identity == remote.identity) return {{{os::loopback, port}}};
  // An address that both hosts have, such as a container bridge's, would connect to the local host.
  std::vector<os::Interface> usable;
  for (const auto& entry : remote.advertised) {
    if (!os::is_loopback(entry.host) && !std::ranges::contains(local.identity, entry.host))
      usable.push_back(entry);
  }
  if (usable.empty()) return {{{os::loopback, port}}};

  const auto is_on_local_subnet = [&](const os::Interface& destination) {
    return std::ranges::any_of(local.advertised, [&](const os::Interface& source) {
      return os::is_same_subnet(source.host, destination.host, source.prefix_bits);
    });
  };
  std::stable_partition(usable.begin(), usable.end(), is_on_local_subnet);
  Routes routes;
  std::vector<os::Address> fallbacks;
  std::set<std::string> interface_names;
  for (const auto& entry : usable) {
    const bool is_raced = is_on_local_subnet(entry) == is_on_local_subnet(usable[0]) &&
                          interface_names.insert(entry.name).second;
    (is_raced ? routes.addresses : fallbacks).push_back({entry.host, port});
  }
  routes.race_count = routes.addresses.size();
  routes.addresses.insert(routes.addresses.end(), fallbacks.begin(), fallbacks.end());
  return routes;
}

}  // namespace unisono::tcp
