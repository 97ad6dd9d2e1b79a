#include "collectives/step.hpp"

#include "os/cpu.hpp"

namespace unisono {
namespace {

// After transferring this many bytes an algorithm suspends even if it could continue, so that the
// engine can wake sleeping peers, poll other groups and detect an abort.
constexpr std::size_t max_bytes_per_poll = 32 * KiB;
constexpr int max_spin_count = 100;  // One or two microseconds.

constexpr Stage copy_stage{.is_first = false, .is_last = true};

}  // namespace

// If nothing is queued, a single-chunk transfer is tried immediately. Most small calls end here.
UNISONO_INLINE void Step::add_transfer(Ranks from, const std::byte* local_input, std::size_t size,
                                       std::byte* output, Ranks to, Stage stage) {
  const std::uint32_t sources_begin = flow_count_;
  const auto targets_begin = static_cast<std::uint32_t>(sources_begin + from.size());
  const auto end = static_cast<std::uint32_t>(targets_begin + to.size());
  if (flows_.size() < end) flows_.resize(end);
  Flow** next = flows_.data() + sources_begin;
  for (const int rank : from)
    *next++ = rank == context_.rank() ? nullptr : &context_.get_flow(rank);
  for (const int rank : to) *next++ = &context_.get_flow(rank);
  const ReduceOp op = operation_->signature.op;
  Transfer transfer{.local_input = local_input,
                    .output = output,
                    .size = size,
                    .chunk_bytes = context_.get_membership().get_chunk_size(size),
                    .sources_begin = sources_begin,
                    .targets_begin = targets_begin,
                    .targets_end = end,
                    .applies_factor = stage.is_first && op == ReduceOp::premultiplied_sum,
                    .divides_average = stage.is_last && op == ReduceOp::average,
                    .is_final_output = stage.is_last && output != nullptr &&
                                       (from.size() > 1 || output != local_input)};
  if (++pending_count_ == 1 && size <= get_chunk_bytes() && advance(transfer)) return;
  flow_count_ = end;
  transfers_.push_back(transfer);
}

void Step::send(Ranks to, ConstBytes data, std::byte* copy) {
  add_transfer(context_.rank(), data.data(), data.size(), copy, to, copy_stage);
}

void Step::contribute(Ranks to, ConstBytes local_input, Stage stage) {
  add_transfer(context_.rank(), local_input.data(), local_input.size(), nullptr, to,
               {.is_first = stage.is_first, .is_last = false});
}

void Step::receive(int from, Bytes into, Ranks relay_to) {
  add_transfer(from, nullptr, into.size(), into.data(), relay_to, copy_stage);
}

void Step::reduce(const Reduce& reduce) {
  add_transfer(reduce.from, reduce.local_input.data(), reduce.local_input.size(), reduce.output,
               reduce.to, reduce.stage);
}

// Over TCP, lockstep would only leave the link idle.
void Step::mark_exchange(int rank) {
  if (context_.get_flow(rank).link.get_capabilities().has_pair_slots) order_after_send();
}

void Step::begin(const Collective& operation) {
  operation_ = &operation;
  slow_staging_ =
      operation.staging && operation.staging->is_slow() ? operation.staging.get() : nullptr;
  header_.context_id = context_.get_membership().id;
  header_.sequence = static_cast<std::uint32_t>(operation.sequence);
  operation.signature.write_to(header_);
  bytes_this_poll_ = 0;
}

Step& Step::yield_turn() {
  bytes_this_poll_ = max_bytes_per_poll;
  return *this;
}

void Step::watch_flow(Flow& flow, Event event) {
  watched_flow_ = &flow;
  watched_event_ = event;
  ++pending_count_;
}

// Returns whether the event has occurred. Probes detect an export handle for a different call.
bool Step::poll_watched_flow() {
  if (watched_event_ == Event::writable) return watched_flow_->link.is_writable(0);
  const bool has_frame = watched_flow_->peek() != nullptr || has_export_handle(*watched_flow_);
  // A failed group drops export handles, so a chunk no longer implies that the peer sent none.
  if (context_.get_failure() != nullptr) return false;
  if (!has_frame) blocked_source_ = watched_flow_;
  return has_frame;
}

bool Step::advance_watch() {
  if (!poll_watched_flow()) {
    revoke_if_lost(*watched_flow_);
    return false;
  }
  watched_flow_ = nullptr;
  --pending_count_;
  return true;
}

bool Step::try_complete() {
  if (pending_count_ > (blocked_source_ != nullptr ? 1 : 0)) advance_all();
  while (pending_count_ != 0 && bytes_this_poll_ < max_bytes_per_poll &&
         blocked_source_ != nullptr) {
    spin_on(std::exchange(blocked_source_, nullptr)->link);
    if (!advance_all()) break;
  }
  blocked_source_ = nullptr;
  return pending_count_ == 0 && bytes_this_poll_ < max_bytes_per_poll;
}

// Spinning on the one missing cell has lower latency than a pass through the progress loop.
void Step::spin_on(Link& link) {
  if (!may_spin || !link.get_capabilities().is_spinnable) return;
  context_.get_router().get_transport().notify();
  for (int i = 0; i < max_spin_count && link.peek() == nullptr; ++i) os::pause_cpu();
}

bool Step::poll() {
  if (!waiter_) return false;
  bytes_this_poll_ = 0;
  const bool made_progress = advance_all();
  blocked_source_ = nullptr;
  if (pending_count_ != 0 || bytes_this_poll_ >= max_bytes_per_poll) return made_progress;
  std::exchange(waiter_, nullptr).resume();
  return true;
}

// A follower may not overtake its leader, the send before it. A leader may not run far ahead, which
// would evict the data from the cache before the follower reaches it.
UNISONO_INLINE bool Step::is_throttled(std::size_t index) const {
  const Transfer& transfer = transfers_[index];
  if (transfer.follows_send) {
    const Transfer& leader = transfers_[index - 1];
    return !leader.is_complete && leader.transferred_bytes <= transfer.transferred_bytes;
  }
  if (index + 1 == transfers_.size()) return false;
  const Transfer& next = transfers_[index + 1];
  if (!next.follows_send || next.is_complete) return false;
  const auto max_lead = context_.get_membership().credit_window_bytes / 4 / get_chunk_bytes() - 1;
  return transfer.transferred_bytes > next.transferred_bytes + max_lead * transfer.chunk_bytes;
}

// Transfers one chunk of each transfer that is ready.
bool Step::advance_all() {
  bool made_progress = watched_flow_ != nullptr && advance_watch();
  for (std::size_t i = 0; i < transfers_.size(); ++i) {
    Transfer& transfer = transfers_[i];
    if (transfer.is_complete || is_throttled(i)) continue;
    made_progress |=
        transfer.follows_send ? advance_follower(transfers_[i - 1], transfer) : advance(transfer);
  }
  if (pending_count_ == 0) {
    transfers_.clear();
    flow_count_ = 0;
  }
  return made_progress;
}

bool Step::flush_flows() {
  std::erase_if(unflushed_flows_, [](Flow* flow) {
    flow->has_pending_flush = !flow->flush_sends();
    return !flow->has_pending_flush;
  });
  return unflushed_flows_.empty();
}

std::vector<Flow*> Step::find_awaited_flows_or_revoke() {
  std::vector<Flow*> flows;
  if (watched_flow_ != nullptr && !poll_watched_flow()) flows.push_back(watched_flow_);
  for (std::size_t i = 0; i < transfers_.size(); ++i) {
    const Transfer& transfer = transfers_[i];
    if (transfer.is_complete || is_throttled(i)) continue;
    for (Flow* flow : get_sources(transfer)) {
      const std::byte* payload = nullptr;
      if (flow == nullptr || (flow->peek() != nullptr && flow->peek_payload(payload))) continue;
      flows.push_back(flow);
    }
    for (Flow* flow : get_targets(transfer)) {
      if (!flow->is_writable(get_chunk_bytes())) flows.push_back(flow);
    }
  }
  // A transfer stops at its first blocked flow, which can hide the loss of another peer.
  for (Flow* flow : flows) revoke_if_lost(*flow);
  if (flows.empty()) flows = unflushed_flows_;
  std::ranges::sort(flows, {}, &Flow::rank);
  flows.erase(std::unique(flows.begin(), flows.end()), flows.end());
  return flows;
}

void Step::cancel() {
  waiter_ = nullptr;
  watched_flow_ = nullptr;
  transfers_.clear();
  flow_count_ = 0;
  blocked_source_ = nullptr;
  unflushed_flows_.clear();
  pending_count_ = 0;
}

}  // namespace unisono
