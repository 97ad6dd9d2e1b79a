#include "run/elastic_admission.hpp"

#include <thread>

#include "base/text.hpp"
#include "run/node_admission.hpp"
#include "store/control_keys.hpp"

namespace unisono::cli {
namespace {

std::string make_round_key(int round_index, std::string_view name) {
  return format_text("unisono/round/{}/{}", round_index, name);
}

std::vector<std::string> split_claims(std::string_view text) {
  return std::ranges::to<std::vector<std::string>>(split(text, "\n"));
}

bool is_connected(KeyValueStore& store, const std::string& claim) {
  return store.get(std::string(control_keys::live_process_prefix) + claim, Millis(0)).has_value();
}

Round select_members(KeyValueStore& store, const NodeSpec& spec,
                     const std::optional<Round>& previous, BootstrapDeadline& deadline) {
  Round round{.index = previous ? previous->index + 1 : 0};
  const auto is_awaited = [&](const std::string& claim) {
    return !std::ranges::contains(round.members, claim) && is_connected(store, claim);
  };
  for (std::optional<Instant> last_call;; std::this_thread::sleep_for(tick_interval)) {
    round.members = list_waiting_nodes(store, round.index);
    round.members.insert(round.members.begin(), get_local_claim());
    if (std::ssize(round.members) >= spec.count) break;
    if (std::ssize(round.members) < *spec.min_count) {
      last_call.reset();
      deadline.check([&] {
        return format_text("at least {} nodes to arrive; there are {}", *spec.min_count,
                           round.members.size());
      });
      continue;
    }
    if (previous && std::ranges::none_of(previous->members, is_awaited)) break;
    if (!last_call) {
      last_call = deadline_after(spec.last_call_timeout);
      if (!previous && spec.last_call_timeout > Millis(1000)) {
        log_message(format_text("{} of up to {} nodes have arrived. Waiting {} s for the others.",
                                round.members.size(), spec.count,
                                to_seconds(spec.last_call_timeout)));
      }
    }
    if (Clock::now() >= *last_call) break;
  }
  round.members.resize(std::min(round.members.size(), static_cast<std::size_t>(spec.count)));
  std::string text;
  for (const std::string& claim : round.members) text += claim + '\n';
  store.set(make_round_key(round.index, "members"), text);
  return round;
}

// Returns nullopt if the round has started without this node.
std::optional<Round> register_for_round(KeyValueStore& store, int round_index,
                                        BootstrapDeadline& deadline) {
  store.append(make_round_key(round_index, "arrivals"), get_local_claim() + '\n');
  std::optional<std::string> members;
  while (!(members = store.get(make_round_key(round_index, "members"), key_poll_interval)))
    deadline.check([] { return "node 0 to admit this node"; });
  Round round{.index = round_index, .members = split_claims(*members)};
  const auto entry = std::ranges::find(round.members, get_local_claim());
  if (entry == round.members.end()) return std::nullopt;
  round.node_index = static_cast<int>(entry - round.members.begin());
  return round;
}

}  // namespace

std::vector<std::string> list_waiting_nodes(KeyValueStore& store, int round_index) {
  auto claims =
      split_claims(store.get(make_round_key(round_index, "arrivals"), Millis(0)).value_or(""));
  std::erase_if(claims, [&](const std::string& claim) { return !is_connected(store, claim); });
  return claims;
}

Round admit_elastic_node(KeyValueStore& store, const NodeSpec& spec, bool is_host,
                         const std::optional<Round>& previous, BootstrapDeadline& deadline) {
  if (is_host) {
    if (!previous) publish_job_options(store, spec);
    return select_members(store, spec, previous, deadline);
  }
  if (!previous) {
    const auto conflict = compare_job_options(store, spec, deadline);
    wait_for_previous_job(store, deadline);
    if (conflict) throw_error(ErrorKind::mismatch, "cannot join the job: {}", *conflict);
    store.set(control_keys::register_process, get_local_claim());
  }
  const int first_index = previous ? previous->index + 1 : 0;
  for (int index = first_index;; ++index) {
    try {
      if (auto round = register_for_round(store, index, deadline)) return std::move(*round);
    } catch (const Error& error) {
      // A node that has never seen a round start may belong to the next job at this address.
      if (error.kind() != ErrorKind::peer_lost || index == 0) throw;
      throw_error(ErrorKind::system, "the job ended before it admitted this node ({})",
                  error.what());
    }
  }
}

}  // namespace unisono::cli
