// Assigns node indices and checks that the launchers' options agree, before any rank starts.
//
// Each launcher claims its index in node 0's store. The outcome is one key, written once: by the
// last node to arrive, or by the first that finds a conflict. A launcher that finds a conflict
// after the job has started fails alone, and leaves a warning for the others.
#pragma once

#include "run/nodes.hpp"
#include "store/bootstrap_deadline.hpp"

namespace unisono::cli {

/// Set once a launcher has left the job. A launcher that arrives later belongs to the next job.
inline constexpr const char* node_left_key = "unisono/admission/left";
/// The warning about the last launcher that was rejected.
inline constexpr const char* rejection_key = "unisono/admission/rejection";

inline constexpr Millis key_poll_interval{500};

/// Identifies this process among all launchers.
const std::string& get_local_claim();
/// On node 0, publishes the options that all nodes must share.
void publish_job_options(KeyValueStore& store, const NodeSpec& spec);
/// Returns the conflict if --nnodes differs from node 0's. Throws if node 0 belongs to another job.
std::optional<std::string> compare_job_options(KeyValueStore& store, const NodeSpec& spec,
                                               BootstrapDeadline& deadline);
/// If the store's job is ending, blocks until the store is lost, and throws that error.
void wait_for_previous_job(KeyValueStore& store, BootstrapDeadline& deadline);

/// Returns this node's index once all nodes have arrived. Throws on every node if they conflict.
int admit_node(KeyValueStore& store, const NodeSpec& spec, bool is_host, const std::string& token,
               BootstrapDeadline& deadline);

/// Tells another node 0 at `spec.master`, if there is one, that this process also claims index 0.
/// Returns the description of the conflict.
std::optional<std::string> report_duplicate_host(const NodeSpec& spec, const std::string& token);

}  // namespace unisono::cli
