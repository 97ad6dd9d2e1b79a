// Decides which nodes take part in each round of a job with `--nnodes MIN:MAX`.
//
// A launcher appends its claim to the round's list of arrivals, and node 0 then publishes the
// members. A launcher that is not among them registers for the next round, which node 0 starts if
// the job has fewer than MAX nodes. A claim counts only while its launcher is connected.
#pragma once

#include "run/nodes.hpp"

namespace unisono::cli {

/// Returns the first round after `previous` that includes this node.
Round admit_elastic_node(KeyValueStore& store, const NodeSpec& spec, bool is_host,
                         const std::optional<Round>& previous, BootstrapDeadline& deadline);

/// The claims of the launchers that wait to join round `round_index`, other than node 0.
std::vector<std::string> list_waiting_nodes(KeyValueStore& store, int round_index);

}  // namespace unisono::cli
