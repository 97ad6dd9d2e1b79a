// The addresses that a rank advertises, and the order in which a peer tries them.
#pragma once

#include <string>
#include <vector>

#include "os/network.hpp"

namespace unisono::tcp {

struct HostAddresses {
  /// All non-loopback addresses. Ranks with equal lists either share a network stack or cannot
  /// reach each other.
  std::vector<std::string> identity;
  std::vector<os::Interface> advertised;
};

struct Routes {
  /// In order of preference. The first `race_count` are on different interfaces, and are raced.
  std::vector<os::Address> addresses;
  std::size_t race_count = 1;
};

Routes find_routes(const HostAddresses& local, const HostAddresses& remote, std::uint16_t port);

}  // namespace unisono::tcp
