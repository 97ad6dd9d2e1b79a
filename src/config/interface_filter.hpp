// The syntax of UNISONO_INTERFACE.
#pragma once

#include <vector>

#include "os/network.hpp"

namespace unisono {

/// The interfaces that match a `list` such as "eth,ib0", "^docker,lo" or "10.1.0.0/16". An entry is
/// a name, a name prefix, an address or a subnet. As in NCCL, "^" excludes its entry and all later
/// ones, and "=" requires exact names.
std::vector<os::Interface> select_interfaces(const std::vector<os::Interface>& interfaces,
                                             std::string_view list);

}  // namespace unisono
