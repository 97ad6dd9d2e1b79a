#include "run/nodes.hpp"

#include "base/text.hpp"
#include "base/wire.hpp"
#include "bootstrap/bootstrap_all_gather.hpp"
#include "bootstrap/store_discovery.hpp"
#include "run/elastic_admission.hpp"
#include "run/node_admission.hpp"
#include "store/control_keys.hpp"

namespace unisono::cli {
namespace {

/// What each node tells the others before its ranks start.
struct NodeInfo {
  [[nodiscard]] std::string encode() const {
    wire::Writer writer;
    for (const std::int32_t number : {rank_count, max_restarts, min_ranks, restart_count})
      writer.write_integer(number);
    for (const auto* text : {&host_name, &role, &run_id, &local_address, &store_host})
      writer.write_string(*text);
    return writer.take_data();
  }

  static NodeInfo decode(std::string_view data) {
    wire::Reader reader(data);
    NodeInfo info;
    for (int* number : {&info.rank_count, &info.max_restarts, &info.min_ranks, &info.restart_count})
      *number = reader.read_integer<std::int32_t>();
    for (std::string* text :
         {&info.host_name, &info.role, &info.run_id, &info.local_address, &info.store_host})
      *text = reader.read_string();
    return info;
  }

  int rank_count = 0;
  int max_restarts = 0;
  int min_ranks = 0;
  int restart_count = 0;
  std::string host_name;
  std::string role;
  std::string run_id;
  std::string local_address;
  std::string store_host;  // The address at which this node has reached node 0.
};

}  // namespace

NodeGroup::NodeGroup(NodeSpec spec, int local_rank_count, const FailurePolicy& policy,
                     const Settings& settings)
    : spec_(std::move(spec)),
      local_rank_count_(local_rank_count),
      policy_(policy),
      first_ranks_{0, local_rank_count},
      host_names_{os::get_host_name()},
      role_world_size_(local_rank_count),
      token_(settings.token),
      run_id_(spec_.run_id.empty() ? "unisono-" + os::generate_random_hex(16) : spec_.run_id) {
  if (is_multi_node()) {
    run_rendezvous(settings);
  } else {
    if (token_.empty()) token_ = std::string(job_token_prefix) + os::generate_random_hex(64);
    store_address_ = {os::loopback, server_.emplace(os::loopback, 0, token_).port()};
    store_ =
        KeyValueStore::connect(store_address_.host, store_address_.port, token_, spec_.timeout);
  }
  // As under torchrun, the ranks can connect a TCPStore to MASTER_ADDR and MASTER_PORT.
  std::string addresses;
  for (const os::Interface& entry : os::list_interfaces()) addresses += entry.host + " ";
  store_->set(control_keys::torch_hosts, addresses);
  if (policy_.min_ranks > get_world_size()) {
    throw_error(ErrorKind::invalid_argument, "--min-ranks is {}, but the job has only {}",
                policy_.min_ranks, get_world_size());
  }
  if (policy_.min_ranks == 0) policy_.min_ranks = get_world_size();
}

BootstrapDeadline NodeGroup::make_deadline() const {
  BootstrapDeadline deadline(spec_.rank ? format_text("node {}", *spec_.rank) : "this node",
                             {.timeout = spec_.timeout});
  deadline.participant_noun = "node";
  return deadline;
}

void NodeGroup::run_rendezvous(const Settings& settings) {
  token_ = get_user_secret(settings);
  const auto discovery =
      spec_.discovery ? spec_.discovery
                      : std::make_shared<const AddressDiscovery>(settings, spec_.master, token_);
  BootstrapDeadline deadline = make_deadline();
  if (!spec_.rank) {
    deadline.hint =
        "If no host owns that address, pass --node-rank on every node or, with c10d, --rdzv-conf "
        "is_host=1 on one";
  }
  if (spec_.discovery) {
    deadline.hint = "If a firewall is between the hosts, open a port range and set UNISONO_PORTS";
    deadline.shorten_warning_delay();
  }

  const auto try_start_server = [&] {
    if (spec_.discovery) return spec_.rank == 0;
    if (!spec_.may_host_store ||
        (spec_.rank ? *spec_.rank != 0 : !is_this_host(spec_.master.host, Millis(5000))))
      return false;
    try {
      return discovery->start_server(deadline).store != nullptr;
    } catch (const Error&) {
      if (!spec_.rank) return false;  // Another launcher on this host has the port.
      if (const auto conflict = report_duplicate_host(spec_, token_))
        throw_error(ErrorKind::mismatch, "cannot join the job: {}", *conflict);
      throw;
    }
  };
  connect_with_retry(
      *discovery, try_start_server, deadline, [&](const ConnectedStore& connected, bool is_host) {
        store_ = connected.store;
        store_address_ = connected.address;
        if (!spec_.discovery) deadline.hint.clear();
        round_ = is_elastic()
                     ? admit_elastic_node(*store_, spec_, is_host, std::nullopt, deadline)
                     : Round{.node_index = admit_node(*store_, spec_, is_host, token_, deadline)};
        exchange_node_infos(deadline);
      });
}

void NodeGroup::join_next_round(int restart_count) {
  restart_count_ = restart_count;
  BootstrapDeadline deadline = make_deadline();
  round_ = admit_elastic_node(*store_, spec_, get_node_index() == 0, round_, deadline);
  exchange_node_infos(deadline);
}

void NodeGroup::exchange_node_infos(BootstrapDeadline& deadline) {
  const NodeInfo local_info{local_rank_count_, policy_.max_restarts, policy_.min_ranks,
                            restart_count_,    os::get_host_name(),  spec_.role,
                            run_id_,           spec_.local_address,  store_address_.host};
  const auto store = is_elastic()
                         ? KeyValueStore::prefixed(store_, format_text("round/{}/", round_.index))
                         : store_;
  const int node_count = is_elastic() ? static_cast<int>(round_.members.size()) : spec_.count;
  std::vector<NodeInfo> infos{local_info};
  if (node_count > 1) {
    const auto result = run_bootstrap_all_gather(store, get_node_index(), node_count, deadline,
                                                 local_info.encode());
    infos = std::ranges::to<std::vector>(std::views::transform(result.payloads, NodeInfo::decode));
  }

  first_ranks_ = {0};
  host_names_.clear();
  role_world_size_ = 0;
  master_host_ = spec_.discovery ? store_address_.host : spec_.master.host;
  for (const NodeInfo& info : infos) {
    if (std::ssize(host_names_) == get_node_index()) first_role_rank_ = role_world_size_;
    if (info.role == spec_.role) role_world_size_ += info.rank_count;
    first_ranks_.push_back(get_world_size() + info.rank_count);
    host_names_.push_back(info.host_name);
    // Ranks may publish MASTER_ADDR, so node 0 uses an address that another host has reached.
    if (spec_.discovery && os::is_loopback(master_host_)) master_host_ = info.store_host;
  }
  if (!infos[0].local_address.empty()) master_host_ = infos[0].local_address;
  run_id_ = infos[0].run_id;
  restart_count_ = infos[0].restart_count;
  policy_.max_restarts = infos[0].max_restarts;
  policy_.min_ranks = is_elastic() ? get_world_size() : infos[0].min_ranks;
}

os::Environment NodeGroup::make_environment(int local_rank, int restart_count) const {
  return {{"RANK", std::to_string(get_first_rank() + local_rank)},
          {"ROLE_RANK", std::to_string(first_role_rank_ + local_rank)},
          {"LOCAL_RANK", std::to_string(local_rank)},
          {"WORLD_SIZE", std::to_string(get_world_size())},
          {"ROLE_WORLD_SIZE", std::to_string(role_world_size_)},
          {"LOCAL_WORLD_SIZE", std::to_string(local_rank_count_)},
          {"GROUP_RANK", std::to_string(get_node_index())},
          {"GROUP_WORLD_SIZE", std::to_string(get_node_count())},
          {"ROLE_NAME", spec_.role},
          {"MASTER_ADDR", master_host_},
          {"MASTER_PORT", std::to_string(store_address_.port)},
          {"TORCHELASTIC_RUN_ID", run_id_},
          {"TORCHELASTIC_RESTART_COUNT", std::to_string(restart_count)},
          {"TORCHELASTIC_MAX_RESTARTS", std::to_string(policy_.max_restarts)},
          {"TORCHELASTIC_USE_AGENT_STORE", "True"},
          {"UNISONO_LAUNCHER", store_address_.to_string()},
          {"UNISONO_RUN_ID", run_id_},
          {"UNISONO_WORLD_SIZE", std::to_string(get_world_size())},
          {"UNISONO_TOKEN", token_}};
}

}  // namespace unisono::cli
