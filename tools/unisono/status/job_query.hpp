// Queries the status report of every rank of the user's running jobs, on any host.
#pragma once

#include <nlohmann/json.hpp>

namespace unisono::cli {

/// The list "jobs" of `unisono status --json`.
nlohmann::json query_jobs();

}  // namespace unisono::cli
