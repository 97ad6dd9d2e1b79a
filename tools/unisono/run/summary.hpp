// The last line of a job: whether its ranks used Unisono, and how long they waited for each other.
#pragma once

#include "bootstrap/launcher_reporter.hpp"

namespace unisono::cli {

std::string format_summary(const std::vector<RankStatistics>& reports, int world_size);

}  // namespace unisono::cli
