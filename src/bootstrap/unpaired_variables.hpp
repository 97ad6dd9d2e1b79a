// Rank and size variables that are set without the other variables of a known launcher.
#pragma once

#include <string>

#include "config/settings.hpp"

namespace unisono {

/// The name of the first variable that is set and holds a global rank, or "".
std::string find_rank_variable(const Variables& variables);

/// For a process whose world size would default to 1. Throws if a variable implies other ranks.
/// Returns a warning if a variable is inconclusive, such as a rank of 0, and otherwise "".
std::string check_unpaired_variables(const Variables& variables);

}  // namespace unisono
