// Membership changes: agree(), shrink(), grow() and join().
//
// Rank 0 admits the joining processes (Admission) and monitors them, and exchanges status messages
// with the other old ranks (GrowCoordinator). So it relays a failure of any process to all others.
//
// grow() is atomic. The old ranks vote on whether the new group is initialized, and only then enter
// its first barrier. A joining process that fails in that barrier stays queued.
#include <exception>

#include "api/admission.hpp"
#include "api/group_state.hpp"
#include "api/grow_coordinator.hpp"
#include "os/system.hpp"
#include "unisono/group.hpp"

#include "base/text.hpp"

namespace unisono {
namespace {

std::unique_ptr<GroupState> initialize_grown_group(Store& store, int rank, int old_size,
                                                   int new_size, const Options& options,
                                                   const Settings& settings,
                                                   const std::function<void()>& check_peers) {
  const auto endpoint = Endpoint::create(store, rank, new_size, options, settings, check_peers);
  auto state = std::make_unique<GroupState>(endpoint, endpoint->id, rank, list_ranks(new_size),
                                            options.timeout);
  state->parent_ranks = list_ranks(old_size);
  state->parent_ranks.resize(static_cast<std::size_t>(new_size), -1);
  return state;
}

}  // namespace

bool Group::agree(bool ok, const VoteOptions& options) {
  return state_->run_vote({.ok = ok}, options).ok;
}

// Ranks that call agree() in the same vote see this as a vote of false.
Group Group::shrink(const VoteOptions& options) {
  const Decision decision = state_->run_vote({.ok = false, .is_final = true}, options);
  std::vector<int> survivors = list_ranks(size());
  std::erase_if(survivors, [&](int rank) { return decision.missing.contains(rank); });
  return subgroup(survivors, "unisono/shrunk");
}

Group Group::grow(Store& store, std::optional<int> join_count) {
  if (join_count.value_or(0) < 0)
    throw_error(ErrorKind::invalid_argument, "grow: cannot admit {} ranks", *join_count);
  const Options options = state_->get_options();
  FailFastStore guarded_store(store);
  GrowCoordinator coordinator(*this, options.timeout);
  std::optional<Admission> admission;
  const auto check_members = [&] {
    coordinator.check_peers();
    if (const auto failure = error()) throw Error(*failure);
  };
  const auto check_peers = [&] { admission ? admission->check_peers() : check_members(); };
  std::optional<ScopedStore> attempt_store;  // Other ranks read its keys until the vote.
  std::optional<Group> grown;
  std::exception_ptr failure;
  try {
    barrier();  // A group that has failed invites no process.
    const Settings settings = Settings::from_environment();
    GrowCoordinator::Plan plan{os::generate_random_number(), 0};
    if (rank() == 0) {
      admission.emplace(guarded_store, plan.attempt_id, check_members);
      plan.admitted_count = admission->admit_processes(size(), join_count, options, settings);
      coordinator.send_plan(plan);
    } else {
      plan = coordinator.wait_for_plan();
    }
    if (plan.admitted_count == 0) {
      grown = subgroup(list_ranks(size()), "unisono/grown");
    } else {
      attempt_store.emplace(guarded_store, get_attempt_prefix(plan.attempt_id), check_peers);
      grown =
          Group(initialize_grown_group(*attempt_store, rank(), size(), size() + plan.admitted_count,
                                       options, settings, check_peers));
    }
    if (admission) admission->wait_until_initialized(options);
    coordinator.exchange_results([&] {
      if (options.check_interrupt) options.check_interrupt();
      check_peers();
    });
  } catch (const Error& error) {
    failure = std::current_exception();
    if (admission) admission->disconnect_all();
    coordinator.send_error(error);
  } catch (...) {
    state_->abort("was interrupted");
    throw;
  }
  const bool is_committed = agree(!failure, {.timeout = coordinator.get_total_timeout()});
  coordinator.close();
  if (failure) std::rethrow_exception(failure);
  if (!is_committed)
    throw_error(ErrorKind::peer_lost, "grow: the new group was not initialized on all ranks");
  grown->barrier(async);  // If it fails, so does the caller's first call.
  return std::move(*grown);
}

Group Group::join(Store& store, const Options& options) {
  BootstrapDeadline deadline("a joining process", options);
  FailFastStore guarded_store(store);
  const Settings settings = Settings::from_environment();
  JoinRequest request(guarded_store, settings);
  while (true) {
    request.wait_for_invitation(deadline);
    bool is_initialized = false;
    try {
      JoinAttempt attempt(request, settings);
      const auto [rank, old_size, new_size] = attempt.wait_for_assignment(deadline);
      Group group(initialize_grown_group(attempt.get_store(), rank, old_size, new_size, options,
                                         settings, [&] { attempt.check_peers(); }));
      is_initialized = true;
      attempt.send_initialized();
      group.barrier();
      return group;
    } catch (const Error& error) {
      // Retry if another process failed. The others keep their old group, or shrink this one.
      if (!is_initialized && (error.kind() != ErrorKind::peer_lost || error.rank() < 0)) throw;
      deadline.hint = format_text("The last attempt failed: {}", error.what());
    }
  }
}

std::vector<int> Group::parent_ranks() const { return state_->parent_ranks; }

}  // namespace unisono
