// Bootstrap takes three exchanges: the PeerInfos, and then the link factories' offers and replies.
// Nothing is opened until the first has shown that all ranks are present.
#include "api/endpoint.hpp"

#include <algorithm>
#include <ranges>

#include "api/peer_info.hpp"
#include "base/text.hpp"
#include "bootstrap/launcher_reporter.hpp"
#include "config/credentials.hpp"
#include "diagnostics/status_report.hpp"
#include "diagnostics/trace.hpp"
#include "transport/connection_manager.hpp"

namespace unisono {
namespace {

// Runs the second and third exchanges, and registers the job for `unisono status`.
auto negotiate_links(BootstrapAllGather& all_gather, const std::vector<PeerInfo>& infos, int rank,
                     tcp::KeyRing keys, const Settings& settings, Endpoint& endpoint) {
  ConnectionPlan plan;
  plan.rank = rank;
  plan.choice = endpoint.options.transport.value_or(settings.transport);
  plan.keys = std::move(keys);
  plan.encryption = settings.encryption;
  plan.streams->fixed_count = settings.stream_count;
  bool has_remote_peers = false;
  for (int peer = 0; peer < std::ssize(infos); ++peer) {
    plan.peers.push_back({all_gather.describe_rank(peer), infos[peer].addresses});
    plan.keys->add_peer(peer, infos[peer].public_key);
    has_remote_peers |= infos[peer].addresses.identity != infos[rank].addresses.identity;
  }
  const std::string reply = plan.read_offers(all_gather.exchange([&] {
    plan.listener = open_listener(has_remote_peers, settings);
    endpoint.registry = std::make_unique<JobRegistry>();
    plan.label = endpoint.registry->get_label();
    return plan.create_offer();
  }));
  plan.read_replies(all_gather.exchange([&] { return std::string(reply); }));
  endpoint.hosts = plan.hosts;
  endpoint.heap = plan.heap;

  JobRegistry::Job job{endpoint.id, rank, plan.keys->get_key_pair().get_private_key(),
                       plan.keys->get_salt(), plan.encryption};
  for (std::size_t peer = 0; peer < infos.size(); ++peer) {
    job.ranks.push_back({infos[peer].process_id, infos[peer].host_name, infos[peer].public_key,
                         plan.peers[peer].routes});
  }
  endpoint.registry->publish(job);
  const auto first_on_host = std::ranges::find(infos, infos[rank].host_name, &PeerInfo::host_name);
  if (first_on_host - infos.begin() == rank) JobRegistry::remove_stale_entries();
  return std::make_unique<ConnectionManager>(std::move(plan));
}

void wait_for_initial_links(Transport& transport, int rank, BootstrapDeadline& deadline) {
  // A copy, since waiting may add links.
  for (const int peer : std::ranges::to<std::vector>(transport.get_linked_peers())) {
    const Link& link = transport.get_link(peer);
    const std::string name = format_text("rank {} ({})", peer, transport.describe_peer(peer));
    while (!link.was_connected() && !link.is_disconnected()) {
      deadline.check([&] { return "a connection to " + name; });
      transport.wait(tick_interval);
    }
    if (link.was_connected() || !deadline.get_options().require_links) continue;
    throw Error(ErrorKind::peer_lost,
                format_text("cannot initialize the group on rank {} ({}): {} {}", rank,
                            os::describe_process(), name, link.get_disconnect_reason()),
                peer);
  }
}

// The result only tunes waiting, so equal host names are sufficient evidence of a shared host.
int count_cores_per_rank(const std::vector<PeerInfo>& infos, std::span<const int> hosts, int rank) {
  std::vector<CpuLimits> host_ranks;
  for (std::size_t peer = 0; peer < infos.size(); ++peer) {
    if (infos[peer].host_name == infos[rank].host_name || hosts[peer] == hosts[rank])
      host_ranks.push_back(infos[peer].cpu_limits);
  }
  return get_cores_per_rank(infos[rank].cpu_limits, host_ranks);
}

void report_statistics(const Endpoint& endpoint, int rank, Instant start_time,
                       const LauncherReporter& reporter) {
  const auto local_count = std::ranges::count(endpoint.hosts, endpoint.hosts[rank]);
  endpoint.scheduler->execute([&](ProgressEngine& engine) {
    reporter.report_statistics({.rank = reporter.rank,
                                .uses_shm = local_count > 1,
                                .uses_tcp = local_count < std::ssize(endpoint.hosts),
                                .call_count = engine.get_recorder().get_record_count(),
                                .wait_duration = endpoint.scheduler->get_wait_duration(),
                                .start_time = start_time,
                                .end_time = Clock::now()});
  });
}

}  // namespace

std::shared_ptr<Endpoint> Endpoint::create(Store& store, int rank, int size, const Options& options,
                                           const Settings& settings,
                                           const std::function<void()>& check_peers) {
  auto endpoint = std::make_shared<Endpoint>();
  endpoint->options = options;
  ProgressScheduler::Config scheduler_config{.check_interrupt = options.check_interrupt};
  std::unique_ptr<ConnectionManager> transport;
  if (size == 1) {
    ConnectionPlan plan;
    plan.peers.push_back({os::describe_process()});
    transport = std::make_unique<ConnectionManager>(std::move(plan));
    endpoint->id = os::generate_random_number();
    scheduler_config.cores_per_rank = os::get_usable_core_count();
  } else {
    Options bootstrap_options = options;
    if (check_peers) {
      bootstrap_options.check_interrupt = [&] {
        if (options.check_interrupt) options.check_interrupt();
        check_peers();
      };
    }
    BootstrapDeadline deadline(format_text("rank {}", rank), bootstrap_options);
    BootstrapAllGather all_gather(store, rank, size, deadline);
    const LauncherReporter reporter = LauncherReporter::connect(settings);
    const auto key_pair = tcp::KeyPair::generate();
    PeerInfo local_info;
    local_info.public_key = key_pair.get_public_key();
    local_info.launcher_rank = reporter.rank;
    local_info.requires_secret =
        !store.is_trusted() || (settings.encryption == Encryption::all && has_user_token(settings));
    const auto infos = exchange_peer_infos(all_gather, local_info, settings);
    // This rank's own requirement does not depend on what the store returns. The salt is written to
    // the job registry, so it is a hash of the user's secret.
    const bool uses_secret =
        local_info.requires_secret || std::ranges::any_of(infos, &PeerInfo::requires_secret);
    const std::string salt =
        uses_secret ? tcp::compute_hmac(get_user_secret(settings), std::to_string(infos[0].nonce))
                    : "";
    endpoint->id = infos[0].nonce;
    if (reporter.report_root_cause) {
      const auto ranks =
          std::ranges::to<std::vector>(std::views::transform(infos, &PeerInfo::launcher_rank));
      endpoint->on_root_cause = [reporter, ranks](int peer) {
        reporter.report_root_cause(ranks[peer]);
      };
    }
    transport =
        negotiate_links(all_gather, infos, rank, tcp::KeyRing(key_pair, salt), settings, *endpoint);
    wait_for_initial_links(*transport, rank, deadline);
    scheduler_config.cores_per_rank = count_cores_per_rank(infos, endpoint->hosts, rank);
    if (reporter.report_statistics) {
      endpoint->on_close = [self = endpoint.get(), reporter, rank, start_time = Clock::now()] {
        report_statistics(*self, rank, start_time, reporter);
      };
    }
  }
  auto trace = settings.trace.empty() ? nullptr : open_trace(settings.trace, endpoint->id, rank);
  ConnectionManager& manager = *transport;
  endpoint->scheduler =
      ProgressScheduler::create(std::move(transport), std::move(scheduler_config));
  endpoint->scheduler->execute([&](ProgressEngine& engine) {
    manager.status_provider = [&engine] {
      return build_status_report(engine.list_pending_operations(), engine.get_recorder());
    };
    manager.set_thread_pool(engine.get_thread_pool());
    engine.get_recorder().set_trace_sink(std::move(trace));
  });
  return endpoint;
}

void Endpoint::close() {
  registry.reset();
  scheduler->stop();
  if (on_close) on_close();
}

}  // namespace unisono
