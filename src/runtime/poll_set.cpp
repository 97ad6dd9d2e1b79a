#include "runtime/poll_set.hpp"

namespace unisono {

bool PollSet::wake_dormant() {
  resources_.router.dispatch_links();  // Their frames may be on links that no active one reads.
  bool progressed = false;
  for (int count = 0; count < dormant_polls_per_round && !dormant_.empty(); ++count) {
    next_dormant_index_ = (next_dormant_index_ + 1) % dormant_.size();
    progressed |= poll_dormant(*dormant_[next_dormant_index_]);
  }
  for (Communicator* communicator : resources_.woken_communicators) activate(*communicator);
  resources_.woken_communicators.clear();
  return progressed;
}

bool PollSet::poll_dormant(Communicator& communicator) {
  const bool progressed = communicator.poll();
  if (progressed || communicator.is_idle()) activate(communicator);
  return progressed;
}

// A communicator that made progress in this round stays active: the work amortizes polling it.
void PollSet::demote_active() {
  const auto get_round = [](const Communicator* communicator) {
    return communicator->schedule.last_progress_round;
  };
  const auto oldest = active_.begin() + min_active_count;
  std::ranges::nth_element(active_, oldest, std::greater(), get_round);
  const auto demoted = std::partition(oldest, active_.end(), [&](const Communicator* communicator) {
    return get_round(communicator) == round_;
  });
  for (Communicator* communicator : std::span(demoted, active_.end())) {
    communicator->schedule = {State::dormant, 0, dormant_.size(), communicator->is_urgent()};
    if (communicator->schedule.was_urgent) ++urgent_dormant_count_;
    dormant_.push_back(communicator);
  }
  active_.erase(demoted, active_.end());
}

void PollSet::remove_dormant(Communicator& communicator) {
  if (communicator.schedule.was_urgent) --urgent_dormant_count_;
  dormant_.back()->schedule.dormant_index = communicator.schedule.dormant_index;
  dormant_[communicator.schedule.dormant_index] = dormant_.back();
  dormant_.pop_back();
}

void PollSet::process_timers(Instant now) {
  for (Communicator* communicator : active_) communicator->process_timers(now);
  // In reverse, because activating a communicator moves the last one to its index.
  for (std::size_t index = dormant_.size(); index-- > 0;) {
    dormant_[index]->process_timers(now);
    poll_dormant(*dormant_[index]);
  }
}

std::vector<PendingOperation> PollSet::list_pending_operations() const {
  std::vector<PendingOperation> pending;
  std::vector<Communicator*> communicators = active_;
  communicators.append_range(slice(std::span(dormant_), 0, 2 * min_active_count));
  for (Communicator* communicator : slice(std::span(communicators), 0, 2 * min_active_count))
    communicator->append_pending_operations(pending);
  return pending;
}

}  // namespace unisono
