// Slurm's compressed host list syntax.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace unisono {

inline constexpr std::size_t max_nodes = 100'000;

/// "n[008-010,15],gpu3" is n008, n009, n010, n15 and gpu3. Throws if it is malformed or too long.
std::vector<std::string> expand_node_list(std::string_view list);

}  // namespace unisono
