#include "run/job_state_store.hpp"

#include <algorithm>
#include <future>

#include "base/text.hpp"
#include "base/wire.hpp"
#include "run/elastic_admission.hpp"
#include "run/node_admission.hpp"
#include "store/control_keys.hpp"

namespace unisono::cli {
namespace {

std::string encode_result(const AttemptResult& result) {
  wire::Writer writer;
  writer.write_integer<std::int32_t>(result.status).write_string(result.message);
  return writer.write_integer(std::to_underlying(result.restart_rule)).take_data();
}

AttemptResult decode_result(std::string_view data) {
  wire::Reader reader(data);
  return {reader.read_integer<std::int32_t>(), std::string(reader.read_string()),
          RestartRule{reader.read_integer<std::uint8_t>()}};
}

std::string make_heartbeat_key(int node) { return format_text("unisono/heartbeat/{}", node); }

}  // namespace

JobStateStore::JobStateStore(const NodeGroup& nodes, os::ProcessSupervisor& supervisor,
                             std::function<void(Millis)> run_event_loop)
    : nodes_(nodes),
      supervisor_(supervisor),
      run_event_loop_(std::move(run_event_loop)),
      requests_(supervisor),
      heartbeats_(static_cast<std::size_t>(nodes.get_node_count())) {}

// The store is lost when node 0 exits. From then on, each node knows only of its local ranks, and
// requests return a default value. `request` can outlive the call, so it must capture by value.
template <class Request, class Result>
Result JobStateStore::run_request(Request request) {
  if (is_store_lost_) return Result();
  auto task = std::make_shared<std::packaged_task<Result(KeyValueStore&)>>(std::move(request));
  auto reply = task->get_future();
  requests_.post_task([task, store = nodes_.get_store()] { (*task)(*store); });
  try {
    wait_for_store();
    return reply.get();
  } catch (const Error& error) {
    is_store_lost_ = true;
    node_losses_.push_back(format_text("node 0 is unreachable ({}).", error.what()));
    for (const int rank : nodes_.get_ranks(0)) outcomes_.emplace(rank, RankOutcome::failed);
    return Result();
  }
}

// Each iteration counts for a bounded time, so that suspending this process causes no timeout.
void JobStateStore::wait_for_store() {
  constexpr Millis poll_interval{100};
  for (Clock::duration elapsed{}; requests_.get_task_count() != 0;) {
    const Millis timeout = supervisor_.get_stop_status() ? shutdown_timeout : node_timeout_;
    if (elapsed >= timeout)
      throw_error(ErrorKind::timeout, "its store has not responded for {} s", to_seconds(timeout));
    const Instant start = Clock::now();
    run_event_loop_(poll_interval);
    elapsed += std::min<Clock::duration>(Clock::now() - start, 2 * poll_interval);
  }
}

std::string JobStateStore::read_value(std::string key) {
  return run_request([key = std::move(key)](KeyValueStore& store) {
    return store.get(key, Millis(0)).value_or("");
  });
}

std::int64_t JobStateStore::add_to_counter(std::string key, std::int64_t amount) {
  return run_request(
      [key = std::move(key), amount](KeyValueStore& store) { return store.add(key, amount); });
}

void JobStateStore::begin_next_attempt() {
  ++attempt_;
  outcomes_.clear();
  result_.reset();
  for (const int rank : nodes_.get_ranks(nodes_.get_node_index()))
    run_request(
        [rank](KeyValueStore& store) { store.erase(LauncherReporter::get_root_cause_key(rank)); });
  run_request([](KeyValueStore& store) {
    store.set(control_keys::clear_torch_keys, "");
    store.erase(RankStatistics::key);
  });
  add_to_counter(make_key("ready"), 1);
}

void JobStateStore::refresh() {
  if (!nodes_.is_multi_node()) return;
  const std::string exits = read_value(make_key("exits"));
  for (wire::Reader reader(exits); !reader.empty();) {
    const int rank = reader.read_integer<std::int32_t>();
    outcomes_.emplace(rank, RankOutcome{reader.read_integer<std::uint8_t>()});
  }
  process_heartbeats();
  if (const auto value = read_value(make_key("result")); !value.empty())
    result_ = decode_result(value);
  rejection_ = read_value(rejection_key);
  restart_for_waiting_nodes();
}

// A job in which a rank has exited is either ending or about to restart.
void JobStateStore::restart_for_waiting_nodes() {
  if (nodes_.get_node_index() != 0 || !nodes_.can_grow() || result_ || !outcomes_.empty()) return;
  const auto claims = run_request([round_index = attempt_ + 1](KeyValueStore& store) {
    return list_waiting_nodes(store, round_index);
  });
  if (!claims.empty()) propose_result({1, "another node has arrived.", RestartRule::always});
}

// A launcher that is killed or loses its host cannot report its ranks, so node 0 marks them failed.
void JobStateStore::process_heartbeats() {
  if (nodes_.get_node_index() != 0) {
    add_to_counter(make_heartbeat_key(nodes_.get_node_index()), 1);
    return;
  }
  for (int node = 1; node < nodes_.get_node_count(); ++node) {
    Heartbeat& heartbeat = heartbeats_[node];
    if (heartbeat.is_lost || Clock::now() < heartbeat.last_changed_at + node_timeout_) continue;
    if (const auto count = add_to_counter(make_heartbeat_key(node), 0); count != heartbeat.count) {
      heartbeat = {count};
      continue;
    }
    heartbeat.is_lost = true;
    const std::size_t exit_count = outcomes_.size();
    for (const int rank : nodes_.get_ranks(node)) record_exit(rank, RankOutcome::failed);
    // Unless the job is fault-tolerant, a launcher exits as soon as its local ranks have.
    if (nodes_.is_fault_tolerant() || outcomes_.size() != exit_count)
      node_losses_.push_back(format_text("node {} has stopped sending heartbeats from {}.", node,
                                         nodes_.get_host_name(node)));
  }
}

void JobStateStore::record_exit(int rank, RankOutcome outcome) {
  if (!outcomes_.emplace(rank, outcome).second || nodes_.get_node_count() == 1) return;
  run_request([key = make_key("exits"), rank, outcome](KeyValueStore& store) {
    wire::Writer writer;
    store.append(key, writer.write_integer<std::int32_t>(rank)
                          .write_integer(std::to_underlying(outcome))
                          .take_data());
  });
}

void JobStateStore::record_departure() {
  if (nodes_.get_node_index() != 0) add_to_counter(node_left_key, 1);
}

int JobStateStore::get_survivor_count() const {
  const auto failure_count = std::ranges::count(std::views::values(outcomes_), RankOutcome::failed);
  return nodes_.get_world_size() - static_cast<int>(failure_count);
}

std::optional<int> JobStateStore::get_blamed_rank(int rank) {
  const auto peer =
      parse_integer(read_value(LauncherReporter::get_root_cause_key(rank))).value_or(-1);
  if (peer < 0 || peer >= nodes_.get_world_size()) return std::nullopt;
  return static_cast<int>(peer);
}

void JobStateStore::propose_result(const AttemptResult& result) {
  if (result_) return;
  const auto stored = run_request([key = make_key("result"), result](KeyValueStore& store) {
    return store.compare_set(key, "", encode_result(result));
  });
  result_ = stored ? decode_result(*stored) : result;
}

void JobStateStore::abort_job(const AttemptResult& result) {
  run_request([key = make_key("result", 1), value = encode_result(result)](KeyValueStore& store) {
    store.set(key, value);
  });
  propose_result(result);
}

std::string JobStateStore::make_key(std::string_view name, int attempt_offset) const {
  return format_text("unisono/attempt/{}/{}", attempt_ + attempt_offset, name);
}

}  // namespace unisono::cli
