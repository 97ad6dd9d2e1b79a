#include "run/node_admission.hpp"

#include <thread>

#include "base/text.hpp"
#include "bootstrap/store_discovery.hpp"
#include "os/system.hpp"

namespace unisono::cli {
namespace {

constexpr const char* node_count_key = "unisono/admission/count";
constexpr const char* run_id_key = "unisono/admission/run_id";
constexpr const char* outcome_key = "unisono/admission/outcome";
constexpr std::string_view admitted_outcome = "admitted";
// Node 0 keeps serving a conflict for this long, so that nodes that are still starting read it too.
constexpr Millis conflict_linger{2000};
constexpr std::size_t nonce_digits = 16;

std::string make_claim_key(int node) { return format_text("unisono/admission/node/{}", node); }

std::string format_node_count(const NodeSpec& spec) {
  return spec.min_count ? format_text("{}:{}", *spec.min_count, spec.count)
                        : std::to_string(spec.count);
}

// Returns the conflict if another process has claimed `node`.
std::optional<std::string> claim_index(KeyValueStore& store, int node) {
  const auto claim = store.compare_set(make_claim_key(node), "", get_local_claim());
  if (!claim || claim == get_local_claim()) return std::nullopt;
  return format_text("two launchers claim node {}: {} and {}; pass each a distinct --node-rank",
                     node, claim->substr(nonce_digits), os::describe_process());
}

// Fails the job if it has not started, and otherwise only warns its nodes.
void publish_conflict(KeyValueStore& store, const std::string& conflict) {
  if (store.compare_set(outcome_key, "", conflict) == admitted_outcome)
    store.set(rejection_key, format_text("rejected a launcher: {}.", conflict));
}

std::string describe_missing_nodes(KeyValueStore& store, int node_count) {
  std::vector<int> missing;
  for (int node = 0; node < node_count; ++node) {
    if (!store.get(make_claim_key(node), Millis(0))) missing.push_back(node);
  }
  return format_text("node{} {:n} of {} to arrive", missing.size() == 1 ? "" : "s", missing,
                     node_count);
}

[[noreturn]] void reject_node(KeyValueStore& store, const std::string& conflict,
                              BootstrapDeadline& deadline) {
  wait_for_previous_job(store, deadline);
  publish_conflict(store, conflict);
  throw_error(ErrorKind::mismatch, "cannot join the job: {}", conflict);
}

int register_client_node(KeyValueStore& store, const NodeSpec& spec, BootstrapDeadline& deadline) {
  if (auto conflict = compare_job_options(store, spec, deadline))
    reject_node(store, *conflict, deadline);
  int node = spec.rank.value_or(0);
  std::optional<std::string> conflict;
  if (spec.rank) {
    conflict = claim_index(store, node);
  } else {
    do {
      node = static_cast<int>(store.add("unisono/nodes", 1));
    } while (node < spec.count && claim_index(store, node));
    if (node >= spec.count) {
      conflict = format_text("--nnodes is {}, but a surplus node ({}) has arrived", spec.count,
                             os::describe_process());
    }
  }
  if (conflict) reject_node(store, *conflict, deadline);
  return node;
}

}  // namespace

// Containers can share both a host name and a pid, so a claim starts with a nonce.
const std::string& get_local_claim() {
  static const std::string claim = os::generate_random_hex(nonce_digits) + os::describe_process();
  return claim;
}

void publish_job_options(KeyValueStore& store, const NodeSpec& spec) {
  store.set(run_id_key, spec.run_id);
  store.set(node_count_key, format_node_count(spec));
}

std::optional<std::string> compare_job_options(KeyValueStore& store, const NodeSpec& spec,
                                               BootstrapDeadline& deadline) {
  std::optional<std::string> expected_count;
  while (!(expected_count = store.get(node_count_key, key_poll_interval)))
    deadline.check([] { return "node 0 to arrive"; });
  const std::string run_id = store.get(run_id_key, Millis(0)).value_or("");
  if (!run_id.empty() && !spec.run_id.empty() && run_id != spec.run_id) {
    wait_for_previous_job(store, deadline);
    throw_error(ErrorKind::mismatch,
                "--rdzv-id is '{}', but the job at that endpoint has '{}'; give each job its own "
                "port in --rdzv-endpoint",
                spec.run_id, run_id);
  }
  if (expected_count == format_node_count(spec)) return std::nullopt;
  return format_text("--nnodes is {} on node 0, but {} on another node ({})", *expected_count,
                     format_node_count(spec), os::describe_process());
}

// The store throws once the previous job's node 0 exits, and the caller then connects again.
void wait_for_previous_job(KeyValueStore& store, BootstrapDeadline& deadline) {
  while (store.get(node_left_key, Millis(0))) {
    deadline.check([] { return "node 0 to finish its previous job"; });
    std::this_thread::sleep_for(tick_interval);
  }
}

std::optional<std::string> report_duplicate_host(const NodeSpec& spec, const std::string& token) {
  try {
    const auto store =
        KeyValueStore::connect(spec.master.host, spec.master.port, token, 2 * key_poll_interval);
    if (!store->get(node_count_key, key_poll_interval)) return std::nullopt;
    auto conflict = claim_index(*store, 0);
    if (conflict) publish_conflict(*store, *conflict);
    return conflict;
  } catch (const Error&) {
    return std::nullopt;  // No launcher with this token listens there.
  }
}

int admit_node(KeyValueStore& store, const NodeSpec& spec, bool is_host, const std::string& token,
               BootstrapDeadline& deadline) {
  if (is_host) {
    claim_index(store, 0);
    publish_job_options(store, spec);
  }
  const int node = is_host ? 0 : register_client_node(store, spec, deadline);
  if (store.add("unisono/admission/arrivals", 1) == spec.count)
    store.compare_set(outcome_key, "", admitted_outcome);

  // The master's address leads either here, through NAT, or to the real node 0.
  const bool may_be_duplicate =
      is_host && !spec.discovery && !is_this_host(spec.master.host, key_poll_interval);
  std::optional<std::string> outcome;
  while (!(outcome = store.get(outcome_key, key_poll_interval))) {
    if (const auto conflict = may_be_duplicate ? report_duplicate_host(spec, token) : std::nullopt)
      publish_conflict(store, *conflict);
    deadline.check([&] { return describe_missing_nodes(store, spec.count); });
  }
  if (outcome == admitted_outcome) return node;
  if (is_host) std::this_thread::sleep_for(conflict_linger);
  throw_error(ErrorKind::mismatch, "cannot start the job: {}", *outcome);
}

}  // namespace unisono::cli
