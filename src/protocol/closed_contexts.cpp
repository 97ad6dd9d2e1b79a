#include "protocol/closed_contexts.hpp"

namespace unisono {

void ClosedContexts::add(std::uint64_t context_id, Entry entry) {
  if (entry.has_unlinked_members) add_to_ranges(context_id);
  if (entry.is_needed()) entries_.emplace(context_id, std::move(entry));
}

void ClosedContexts::add_to_ranges(std::uint64_t context_id) {
  std::uint64_t last = context_id;
  if (const auto next = ranges_.extract(context_id + 1)) last = next.mapped();
  const auto successor = ranges_.upper_bound(context_id);
  if (successor != ranges_.begin() && std::prev(successor)->second + 1 == context_id) {
    std::prev(successor)->second = last;
  } else {
    ranges_.emplace(context_id, last);
  }
}

void ClosedContexts::handle_leave(std::uint64_t context_id, int peer) {
  const auto found = entries_.find(context_id);
  if (found == entries_.end()) return;
  std::erase(found->second.open_peers, peer);
  if (!found->second.is_needed()) entries_.erase(found);
}

bool ClosedContexts::contains(std::uint64_t context_id) const {
  const auto successor = ranges_.upper_bound(context_id);
  return entries_.contains(context_id) ||
         (successor != ranges_.begin() && context_id <= std::prev(successor)->second);
}

const ClosedContexts::Entry* ClosedContexts::find_entry(std::uint64_t context_id) const {
  const auto found = entries_.find(context_id);
  return found != entries_.end() ? &found->second : nullptr;
}

}  // namespace unisono
