#include "transport/connection_manager.hpp"

#include <algorithm>

namespace unisono {
namespace {

// Up to this many ranks connect all pairs at start-up, to detect firewalls early. In a larger world
// a rank connects to its host's ranks and its two neighbours, and to the others on first use.
constexpr int max_fully_connected_ranks = 32;

// The lower rank of a pair dials later, since the higher rank's attempt nearly always succeeds.
constexpr Millis second_dial_delay{500};
constexpr Millis startup_grace_period{5000};
constexpr Millis on_demand_grace_period{500};
// How long to wait for peers to read the last frames. An idle peer does so within a tick.
constexpr Millis linger_timeout{2000};

}  // namespace

ConnectionManager::ConnectionManager(ConnectionPlan plan)
    : plan_(std::move(plan)), links_(plan_.peers.size()) {
  shared_states_ = plan_.shared_states;
  exporter_ = plan_.exporter.get();
  if (!plan_.keys) return;
  const int rank = plan_.rank;
  connector_.emplace(poller_, std::move(plan_.listener), *plan_.keys, rank, plan_.encryption,
                     static_cast<Client&>(*this));
  const auto size = static_cast<int>(links_.size());
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank && plan_.hosts[peer] == plan_.hosts[rank]) get_or_create_link(peer);
  }
  for (int peer = 0; peer < size; ++peer) {
    const bool is_neighbour = (peer + 1) % size == rank || (rank + 1) % size == peer;
    if (peer == rank || (size > max_fully_connected_ranks && !is_neighbour && !links_[peer]))
      continue;
    get_or_create_link(peer);
    connector_->dial(peer, plan_.peers[peer].routes, rank < peer ? second_dial_delay : Millis(0),
                     startup_grace_period);
  }
}

LinkFactory& ConnectionManager::select_factory(int peer) {
  const auto can_connect = [&](const auto& factory) { return factory->can_connect(peer); };
  return **std::ranges::find_if(plan_.factories, can_connect);
}

SocketLink& ConnectionManager::get_or_create_link(int peer) {
  if (!links_[peer]) {
    links_[peer] = select_factory(peer).create_link(peer);
    linked_peers_.push_back(peer);
  }
  return *links_[peer];
}

Link& ConnectionManager::get_link(int peer) {
  if (links_[peer]) return *links_[peer];
  connector_->dial(peer, plan_.peers[peer].routes, Millis(0), on_demand_grace_period);
  return get_or_create_link(peer);
}

std::string ConnectionManager::describe_route(int peer) {
  if (!links_[peer] || !links_[peer]->was_connected()) return "none";
  const LinkFactory& factory = select_factory(peer);
  if (!factory.sends_frames_on_socket()) return factory.get_name();
  const std::string route = factory.get_name() + " to " + links_[peer]->get_peer_host() + ", the ";
  if (should_race(peer)) return route + "fastest of several links";
  const bool is_only_route = plan_.peers[peer].routes.addresses.size() == 1;
  return route + (is_only_route ? "only route" : "first route to answer");
}

bool ConnectionManager::needs_connection(int peer) {
  if (!is_peer(peer)) return false;
  return !links_[peer] || (!links_[peer]->was_attached() && !links_[peer]->is_disconnected());
}

void ConnectionManager::wait(Millis timeout) {
  if (connector_) {
    const Instant now = Clock::now();
    timeout = time_until(std::min(connector_->process_timers(now), now + timeout));
    if (now - timers_processed_at_ >= response_timeout) {
      timers_processed_at_ = now;
      for (const int peer : linked_peers_) {
        links_[peer]->process_timers(now);
        connector_->dial_streams(peer, links_[peer]->get_requested_stream_count());
      }
    }
  }
  if (timeout <= Millis(0)) return poller_.wait(timeout);
  const bool can_sleep = std::ranges::all_of(shared_states_, &SharedLinkState::prepare_to_sleep);
  poller_.wait(can_sleep ? timeout : Millis(0));
  for (SharedLinkState* state : shared_states_) state->finish_sleep();
}

void ConnectionManager::shut_down() {
  connector_.reset();
  for (const int peer : linked_peers_) links_[peer]->shut_down();
  const Instant deadline = deadline_after(linger_timeout);
  const auto is_done = [&](int peer) {
    return links_[peer]->is_disconnected() || links_[peer]->is_excluded_for(response_timeout);
  };
  while (!std::ranges::all_of(linked_peers_, is_done) && Clock::now() < deadline)
    poller_.wait(tick_interval);
  for (const int peer : linked_peers_) links_[peer]->disconnect("was disconnected by this rank");
}

}  // namespace unisono
