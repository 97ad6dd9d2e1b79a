// `unisono doctor` builds a report as JSON, and prints it either as JSON or as text.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "unisono/rendezvous.hpp"

namespace unisono::cli {

using Json = nlohmann::ordered_json;

inline void add_problem(Json& report, const std::string& problem, const std::string& fix) {
  report["problems"].push_back({{"problem", problem}, {"fix", fix}});
}

/// Returns the world size that the launcher has set.
int check_launcher(Json& report);
void check_host(Json& report);
void check_torch(Json& report);
/// Every rank of the job calls this, and rank 0's report gets the results.
void check_pairs(Json& report, const Rendezvous& rendezvous);

}  // namespace unisono::cli
