#include "runtime/progress_engine.hpp"

#include "base/text.hpp"

namespace unisono {

Router::RankStatus ProgressEngine::get_rank_status(std::uint64_t context_id) {
  auto* queried = static_cast<Communicator*>(resources_.router.find_handler(context_id));
  const std::uint64_t last_sequence = queried != nullptr ? queried->get_last_sequence() : 0;
  const auto describe_call = [&](const OperationRecord& call) {
    const bool is_same_group =
        queried != nullptr && call.group_index == queried->get_context().get_group_index();
    return call.describe() + (is_same_group ? "" : " of another group");
  };
  if (const auto pending = list_pending_operations(); !pending.empty()) {
    const PendingOperation& first = pending[0];
    std::string text = format_text("has been in {} for {:.1f} s", describe_call(first.call),
                                   to_seconds(first.elapsed));
    const char* prefix = first.call.group_index == 0 ? ", waiting for " : ", waiting for global ";
    if (!first.awaited_ranks.empty()) text += prefix + format_ranks(first.awaited_ranks);
    return {last_sequence, std::move(text)};
  }
  const auto recent = recorder_.get_recent_records();
  if (recent.empty()) return {last_sequence, "has made no call yet"};
  const auto idle = std::chrono::floor<Millis>(recorder_.get_time() - recent.back().end_time);
  return {last_sequence,
          format_text("has made no call for {:.1f} s, since {}",
                      to_seconds(std::max(idle, Millis(0))), describe_call(recent.back()))};
}

}  // namespace unisono
