#include "support/simulation.hpp"

#include <algorithm>
#include <numeric>

#include "collectives/selection.hpp"
#include "os/system.hpp"
#include "support/simulated_exporter.hpp"
#include "support/simulated_link.hpp"

namespace unisono::testing {

std::uint64_t get_seed_count(std::uint64_t usual_count) {
  return usual_count *
         std::stoul(os::get_environment_variable("UNISONO_TESTS_EFFORT").value_or("1"));
}

class Simulation::Rank final : public Transport, private SharedLinkState {
 public:
  Rank(Simulation& simulation, int rank, std::size_t chunk_bytes)
      : exporter(simulation),
        engine(*this),
        topology(rank, simulation.hosts_),
        simulation_(simulation),
        rank_(rank) {
    shared_states_.push_back(this);
    if (chunk_bytes != 0) chunk_config_ = {chunk_bytes, 4 * chunk_bytes};
    communicator = engine.open({1, rank, topology.all_ranks.ranks, chunk_config_.chunk_bytes,
                                chunk_config_.credit_window_bytes});
  }

  void start(const Case& test_case) {
    checker.emplace(test_case, topology.rank, topology.size());
    call.emplace(communicator.get(), topology, tree, test_case.kind);
    const CallDescriptor& descriptor = get_descriptor(test_case.kind);
    if (is_rooted(test_case.kind)) call->set_root(test_case.root);
    const bool split_input = is_per_rank(descriptor.input);
    const bool split_output = is_per_rank(descriptor.output);
    if (exporter_ != nullptr && split_input) {
      // Only one contiguous input can be exported. The checker's even blocks are adjacent.
      call->set_split_input(
          {checker->inputs[0].data, test_case.count * topology.size(), test_case.type});
    } else if (!checker->inputs.empty()) {
      split_input ? (void)call->set_inputs(checker->inputs) : call->set_input(checker->inputs[0]);
    }
    if (!checker->outputs.empty())
      split_output ? (void)call->set_outputs(checker->outputs)
                   : call->set_output(checker->outputs[0]);
    if (is_reduction(test_case.kind)) call->set_reduction(checker->reduction);
    if (descriptor.extent == Extent::count) {
      call->set_extent(test_case.count);
      if (split_input) call->set_extent(std::span<const ConstBuffer>(checker->inputs));
      if (split_output) call->set_extent(std::span<const Buffer>(checker->outputs));
    }
    call->finalize();
    call->timeout = timeout;
    // Exported buffers are never staged, and uneven in-place blocks overlap arbitrarily.
    if (exporter_ == nullptr && test_case.seed % 2 == 1 &&
        !(test_case.uneven && test_case.in_place))
      call->staging = checker->create_slow_staging();
    engine.start(*call);
  }

  // Each operation is started when the one before it has ended.
  void handle_completions() {
    while (engine.has_completed()) {
      const Operation& operation = engine.pop_completed();
      if (step_count != 0) return continue_training(operation);
      if (&operation == &*call) {
        check_result();
      } else if (const int index = state.ended_vote_count++; !operation.error) {
        state.decisions[index] = votes.back().decision;
      }
      if (!is_recovering || votes.size() == state.decisions.size()) return;
      const bool is_shrinking = !votes.empty();
      start_vote({.ok = !is_shrinking && !state.outcome.error, .is_final = is_shrinking});
    }
  }

  void start_step() {
    const Membership& membership = communicator->get_context().get_membership();
    const std::uint64_t seed = wire::mix(membership.id, simulation_.seed_ + state.commits.size());
    state.outcome.error.reset();
    start(Case::create_random(seed, topology.size(), KiB));
  }

  void start_unchecked(CallKind kind, Buffer buffer) {
    const std::size_t count = buffer.count / simulation_.ranks_.size();
    const Buffer local_block(
        static_cast<std::byte*>(buffer.data) + rank_ * count * size_of(buffer.type), count,
        buffer.type);
    call.emplace(communicator.get(), topology, tree, kind);
    if (kind == CallKind::reduce || kind == CallKind::broadcast) call->set_root(0);
    kind == CallKind::reduce_scatter
        ? (void)call->set_split_input(buffer)
        : call->set_input(kind == CallKind::all_gather ? local_block : buffer);
    kind == CallKind::all_gather
        ? (void)call->set_split_output(buffer)
        : call->set_output(kind == CallKind::reduce_scatter ? local_block : buffer);
    call->set_extent(buffer.count);
    call->finalize();
    call->timeout = Millis::max();
    engine.start(*call);
  }

  void exit_process(ExitCause cause) {
    state.has_exited = true;
    exit_cause_ = cause;
    for (auto& [peer, link] : links_) link->close(cause);
  }

  void enable_zero_copy() { exporter_ = &exporter; }

  void poll_links() {
    for (auto& [peer, link] : links_) link->poll_control();
  }

  Link& get_link(int peer) override {
    if (!links_.contains(peer)) {
      Rank& other = *simulation_.ranks_[peer];
      SimulatedLink& link = add_link(peer);
      link.connect(other.add_link(rank_));
      if (other.state.has_exited) link.other->close(other.exit_cause_);
    }
    return *links_[peer];
  }
  std::span<const int> get_linked_peers() override { return linked_; }
  std::string describe_peer(int /*peer*/) override { return "simulated"; }
  std::string describe_route(int /*peer*/) override { return "simulated"; }
  std::byte* reserve_slot(std::size_t size) override {
    slot_.assign(size, std::byte{0xdd});
    return simulation_.injects_delays_ && simulation_.random_() % 8 == 0 ? nullptr : slot_.data();
  }
  void notify() override {}
  bool prepare_to_sleep() override { return true; }
  void finish_sleep() override {}
  bool is_connecting() override { return false; }
  void wait(Millis /*timeout*/) override { poll_links(); }
  void wake() override {}
  void shut_down() override { exit_process(ExitCause::normal); }

  SimulatedExporter exporter;  // It must outlive the pending operations.
  ProgressEngine engine;
  Topology topology;
  Tree tree;
  std::optional<CollectiveChecker> checker;
  std::optional<Call> call;
  std::unique_ptr<Communicator> communicator;
  std::size_t round = 0;
  std::size_t network_bytes = 0;
  int turn_count = 0;
  Millis timeout = Millis::max();
  bool is_recovering = false;
  std::size_t step_count = 0;
  std::deque<Vote> votes;
  Recovery state;

 private:
  void start_vote(const Decision& proposal) {
    Vote& vote = votes.emplace_back(communicator.get());
    vote.decision = proposal;
    vote.timeout = timeout;
    engine.start(vote);
  }

  void continue_training(const Operation& operation) {
    if (operation.type == Operation::Type::close) return exit_process(ExitCause::normal);
    if (operation.type == Operation::Type::collective) {
      check_result();
      return start_vote({.ok = !state.outcome.error, .is_final = false});
    }
    if (operation.error) return leave_job();
    const Decision& decision = votes.back().decision;
    std::vector<int> members;
    for (int rank = 0; rank < topology.size(); ++rank) {
      if (!decision.missing.contains(rank))
        members.push_back(communicator->get_context().get_membership().peers[rank]);
    }
    if (decision.is_final) {
      open_group(members);
    } else if (decision.ok) {
      state.commits.push_back(members);
    } else {
      return start_vote({.ok = false, .is_final = true});
    }
    state.commits.size() == step_count ? leave_job() : start_step();
  }

  void open_group(const std::vector<int>& members) {
    std::vector<int> hosts;
    std::uint64_t id = communicator->get_context().get_membership().id;
    for (const int member : members) {
      hosts.push_back(simulation_.hosts_[member]);
      id = wire::mix(id, member);
    }
    const auto rank = static_cast<int>(std::ranges::find(members, rank_) - members.begin());
    topology = Topology(rank, hosts);
    tree = {};
    old_communicators_.push_back(std::move(communicator));
    communicator = engine.open(
        {id, rank, members, chunk_config_.chunk_bytes, chunk_config_.credit_window_bytes});
  }

  void leave_job() {
    if (simulation_.random_() % 2 == 0) return exit_process(ExitCause::killed);
    engine.start(close_operation_.emplace(Operation::Type::close, communicator.get()));
  }

  void check_result() {
    state.outcome.has_ended = true;
    try {
      if (call->error) std::rethrow_exception(call->error);
      state.outcome.verification_error = checker->verify();
    } catch (const Error& error) {
      state.outcome.error = error;
    }
  }

  SimulatedLink& add_link(int peer) {
    linked_.push_back(peer);
    return *(links_[peer] =
                 std::make_unique<SimulatedLink>(simulation_, rank_, peer, round, network_bytes));
  }

  Simulation& simulation_;
  int rank_;
  selection::ChunkConfig chunk_config_ = selection::select_chunk_config(topology);
  std::vector<std::unique_ptr<Communicator>> old_communicators_;
  std::optional<Operation> close_operation_;
  ExitCause exit_cause_ = ExitCause::normal;
  std::map<int, std::unique_ptr<SimulatedLink>> links_;
  std::vector<int> linked_;
  std::vector<std::byte> slot_;
};

Simulation::Simulation(const std::vector<int>& hosts, std::uint64_t seed, std::size_t chunk_bytes)
    : hosts_(hosts), seed_(seed), random_(seed) {
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    ranks_.push_back(std::make_unique<Rank>(*this, rank, chunk_bytes));
  }
}

Simulation::~Simulation() = default;

// A real rank drains its links and probes its peers only before it sleeps, so a simulated one does
// so only after a round without progress.
bool Simulation::run_round(bool is_stalled) {
  bool has_progress = false;
  injects_delays_ = !is_stalled;
  if (++round_count_ <= faults_.cut_round + 1) cut_time_ = now_;
  const std::size_t first = random_() % ranks_.size();  // Whose deadline counts, if two tie.
  for (std::size_t turn = 0; turn < ranks_.size(); ++turn) {
    const std::size_t index = (is_stalled ? first + turn : random_()) % ranks_.size();
    Rank& rank = *ranks_[index];
    const auto is_due = [&](const FaultPoint& point) {
      return std::cmp_equal(point.rank, index) && point.turn == rank.turn_count;
    };
    if (rank.state.has_exited || (faults_.stop && is_due(*faults_.stop))) continue;
    if (std::ranges::any_of(faults_.deaths, is_due)) {
      rank.exit_process(ExitCause::killed);
      has_progress = true;
      continue;
    }
    if (faults_.has_random_timeouts && random_() % 32 == 0) now_ += rank.timeout;
    rank.poll_links();
    if (is_stalled || (faults_.has_random_timeouts && random_() % 2 == 0)) {
      rank.engine.drain();
      rank.engine.process_timers(now_);
    }
    if (rank.engine.poll()) {
      ++rank.turn_count;
      has_progress = true;
    }
    rank.handle_completions();
  }
  return has_progress;
}

// Returns after `max_idle_seconds` without progress, or once no live rank is busy.
void Simulation::run_until_idle(int max_idle_seconds) {
  const auto is_busy = [](const auto& rank) {
    return !rank->state.has_exited && rank->engine.is_busy();
  };
  for (int idle = 0; idle < 4 + 2 * max_idle_seconds;) {
    if (idle >= 4 && std::ranges::none_of(ranks_, is_busy)) return;
    if (idle >= 4 && idle % 2 == 0) now_ += std::chrono::seconds(1);
    idle = run_round(idle >= 2) ? 0 : idle + 1;
  }
}

bool Simulation::is_cut(int a, int b) const {
  const auto connects = [&](const auto& pair) {
    return pair == std::pair(a, b) || pair == std::pair(b, a);
  };
  return round_count_ >= faults_.cut_round && round_count_ < faults_.heal_round &&
         std::ranges::any_of(faults_.cuts, connects);
}

std::vector<Simulation::Outcome> Simulation::run(const std::vector<Case>& cases,
                                                 std::optional<FaultPoint> death) {
  if (death) faults_.deaths = {*death};
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank)
    ranks_[rank]->start(cases[rank % cases.size()]);
  run_until_idle(1);
  std::vector<Outcome> outcomes;
  outcomes.reserve(ranks_.size());
  for (const auto& rank : ranks_) outcomes.push_back(rank->state.outcome);
  return outcomes;
}

std::vector<Simulation::Recovery> Simulation::recover(const Case& test_case, FaultPlan faults) {
  constexpr int timeout = 4;
  faults_ = std::move(faults);
  // Without a suspended rank, recovery must not depend on a timeout.
  const bool uses_timeouts = faults_.stop || faults_.has_random_timeouts;
  for (const auto& rank : ranks_) {
    rank->is_recovering = true;
    if (uses_timeouts) rank->timeout = std::chrono::seconds(timeout);
    rank->start(test_case);
  }
  run_until_idle(uses_timeouts ? 3 * timeout : 1);
  if (std::exchange(faults_.stop, std::nullopt)) run_until_idle(3 * timeout);
  return get_states();
}

std::vector<Simulation::Recovery> Simulation::train(int step_count, FaultPlan faults) {
  constexpr int max_idle_seconds = 60;
  faults_ = std::move(faults);
  const auto timeout = std::chrono::seconds(1 + random_() % 4);
  for (const auto& rank : ranks_) {
    rank->step_count = static_cast<std::size_t>(step_count);
    rank->timeout = timeout;
    rank->start_step();
  }
  run_until_idle(max_idle_seconds);
  if (std::exchange(faults_.stop, std::nullopt)) run_until_idle(max_idle_seconds);
  return get_states();
}

System Simulation::get_system(int rank) const {
  return faults_.systems.empty() ? System::gnu_linux : faults_.systems[rank];
}

std::vector<Simulation::Recovery> Simulation::get_states() const {
  std::vector<Recovery> states;
  states.reserve(ranks_.size());
  for (const auto& rank : ranks_) states.push_back(rank->state);
  return states;
}

Simulation::Costs Simulation::measure_costs(CallKind kind, std::size_t bytes) {
  std::vector<std::uint8_t> zeros(bytes);
  injects_delays_ = false;
  tick_ = 1;
  for (const auto& rank : ranks_) rank->start_unchecked(kind, zeros);
  for (int idle = 0; idle < 2; ++idle, ++tick_) {
    for (const auto& rank : ranks_) {
      if (idle != 0) rank->engine.drain();
    }
    for (const auto& rank : ranks_) {
      if (rank->engine.poll()) idle = -1;
    }
  }
  for (const auto& rank : ranks_) {
    if (!rank->engine.has_completed()) throw std::runtime_error("a rank hangs");
    if (const auto error = rank->engine.pop_completed().error) std::rethrow_exception(error);
  }
  return get_costs();
}

Simulation::Costs Simulation::get_costs() const {
  Costs max_costs;
  for (const auto& rank : ranks_) {
    max_costs.network_bytes = std::max(max_costs.network_bytes, rank->network_bytes);
    max_costs.rounds = std::max(max_costs.rounds, rank->round);
    max_costs.links = std::max(max_costs.links, rank->get_linked_peers().size());
  }
  return max_costs;
}

void Simulation::enable_zero_copy(int rank) { ranks_[rank]->enable_zero_copy(); }

Transport& Simulation::get_transport(int rank) { return *ranks_[rank]; }

void Simulation::kill_rank(int rank) { ranks_[rank]->exit_process(ExitCause::killed); }

int Simulation::get_turn_count(int rank) const { return ranks_[rank]->turn_count; }

}  // namespace unisono::testing
