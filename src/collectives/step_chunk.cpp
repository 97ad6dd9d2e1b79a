// How a Step transfers one chunk.
#include "collectives/step.hpp"
#include "os/cpu.hpp"

namespace unisono {

// Returns whether a chunk was transferred: from all sources to all targets, or not at all. No frame
// is held between calls, so the router may move any waiting chunk to the unexpected queue.
bool Step::advance(Transfer& transfer) {
  header_.size = static_cast<std::uint32_t>(transfer.get_next_size());
  if (operation_->signature.extent_kind == Extent::pairwise)
    header_.total_size = operation_->signature.encode_extent(transfer.size);

  const auto from = get_sources(transfer);
  for (Flow* flow : from) {
    if (flow != nullptr && !match_chunk_or_revoke(*flow)) return false;
  }
  if (slow_staging_ != nullptr) {
    if (transfer.local_input != nullptr)
      slow_staging_->reach({transfer.local_input + transfer.transferred_bytes, header_.size});
    if (transfer.output != nullptr)
      slow_staging_->reach({transfer.output + transfer.transferred_bytes, header_.size});
  }
  const bool receives_directly = can_receive_directly(transfer);
  if (!(receives_directly ? receive_chunk(transfer) : produce_chunk(transfer))) return false;
  for (Flow* flow : from) {
    if (flow != nullptr && flow->release()) require_flush(*flow);
  }
  if (slow_staging_ != nullptr && transfer.is_final_output)
    slow_staging_->produced({transfer.output + transfer.transferred_bytes, header_.size});

  bytes_this_poll_ += header_.size;
  transfer.transferred_bytes += header_.size;
  transfer.is_complete = transfer.transferred_bytes == transfer.size;
  if (transfer.is_complete) --pending_count_;
  return true;
}

// The kernel that reads a pair slot refills it with the leader's next chunk, which is then sent.
bool Step::advance_follower(Transfer& leader, Transfer& follower) {
  refill_ = get_refill(leader, follower);
  const bool made_progress = advance(follower);
  if (made_progress && refill_.input != nullptr) advance(leader);
  refill_ = {};
  return made_progress;
}

kernels::Refill Step::get_refill(const Transfer& leader, const Transfer& follower) {
  if (leader.is_complete || leader.get_next_size() != follower.get_next_size()) return {};
  if (leader.applies_factor || slow_staging_ != nullptr || uses_thread_pool()) return {};
  const auto from = get_sources(follower);
  if (get_targets(leader).size() != 1 || from.size() > 2 || !get_targets(follower).empty())
    return {};
  Flow* flow = get_targets(leader)[0];
  if (std::ranges::find(from, flow) == from.end() || flow->peek() == nullptr) return {};
  return {flow->get_reusable_payload(), leader.local_input + leader.transferred_bytes};
}

UNISONO_INLINE bool Step::match_chunk_or_revoke(Flow& flow) {
  const FrameHeader* header = flow.peek();
  if (header == nullptr) {
    blocked_source_ = &flow;
    revoke_if_lost(flow);
    return false;
  }
  if (is_same_call(*header, header_) && header->size == header_.size) {
    flow.last_received_sequence = operation_->sequence;
    return true;
  }
  context_.revoke_for_mismatch(Signature::read_from(header_), operation_->sequence, flow.rank,
                               *header);
  return false;
}

// A peer's disconnection is an error only for ranks that are blocked on it.
void Step::revoke_if_lost(Flow& flow) {
  if (flow.is_exhausted()) context_.revoke_for_loss(flow);
}

// Detects payloads that the sender has reclaimed. Must precede sending data derived from them.
bool Step::verify_sources_or_revoke(const Transfer& transfer) {
  for (Flow* flow : get_sources(transfer)) {
    if (flow == nullptr || flow->is_intact()) continue;
    context_.revoke_for_reclaimed_payload(*flow);
    return false;
  }
  return true;
}

UNISONO_INLINE bool Step::can_receive_directly(const Transfer& transfer) const {
  const auto from = get_sources(transfer);
  if (from.size() != 1 || from[0] == nullptr || !get_targets(transfer).empty()) return false;
  if (!from[0]->link.get_capabilities().has_mapped_payloads) return true;
  // The link's own copy cannot use streaming stores, a refill or the thread pool.
  return operation_->store_hint == kernels::StoreHint::cached && refill_.input == nullptr &&
         !uses_thread_pool();
}

UNISONO_INLINE bool Step::receive_chunk(const Transfer& transfer) {
  Flow& source = *get_sources(transfer)[0];
  if (source.receive_into(transfer.output + transfer.transferred_bytes))
    return header_.size <= max_inline_bytes || verify_sources_or_revoke(transfer);
  revoke_if_lost(source);
  return false;
}

// Copies or reduces the sources' chunks, writes the result to the output and sends it.
UNISONO_INLINE bool Step::produce_chunk(const Transfer& transfer) {
  bool needs_slot = false;
  for (Flow* flow : get_targets(transfer)) {
    if (!flow->is_writable(header_.size)) {
      revoke_if_lost(*flow);
      return false;
    }
    needs_slot |= flow->link.get_capabilities().requires_slots;
  }
  const auto from = get_sources(transfer);
  for (std::size_t i = 0; i < from.size(); ++i) {
    if (from[i] == nullptr) {
      inputs_[i] = transfer.local_input + transfer.transferred_bytes;
    } else if (!from[i]->peek_payload(inputs_[i])) {
      revoke_if_lost(*from[i]);
      return false;
    }
  }
  const auto to = get_targets(transfer);
  std::byte* output =
      transfer.output != nullptr ? transfer.output + transfer.transferred_bytes : nullptr;
  const std::byte* payload = inputs_[0];
  // memcpy overwrites whole cache lines without fetching them. A reduction kernel that stores
  // directly into the slot is up to three times slower where the cores share no cache.
  const auto produce = [&] {
    if (from.size() == 1 && !transfer.applies_factor) return payload;
    if (output == nullptr) output = get_scratch();
    reduce_chunk(transfer, output);
    return payload = output;
  };
  const auto fill = [&](std::byte* slot, auto... args) {
    if (slot != refill_.input) copy(slot, args...);
  };
  const auto send = [&](const std::byte* data) {
    if (refill_.input != nullptr && payload == refill_.input) {
      kernels::copy_by_vectors(output, payload, header_.size, operation_->store_hint, refill_);
    } else if (output != nullptr) {
      copy(output, payload, header_.size, operation_->store_hint);
    }
    if (header_.size > max_inline_bytes && !verify_sources_or_revoke(transfer)) return false;
    for (Flow* flow : to) {
      if (flow->send(header_, data)) require_flush(*flow);
    }
    return true;
  };
  return context_.get_router().get_slot_writer().try_send(
      {needs_slot, to.size() == 1 ? &to[0]->link : nullptr}, header_.size, produce, fill, send);
}

UNISONO_INLINE void Step::reduce_chunk(const Transfer& transfer, std::byte* output) {
  const std::size_t size = header_.size;
  ReduceOp op = operation_->signature.op;
  const auto from = get_sources(transfer);
  const auto inputs = std::span(inputs_).first(from.size());
  if (transfer.applies_factor) {
    if (inputs.size() == 1) return compute(op, {inputs, output, size, operation_->factor});
    const std::byte*& local_input = inputs[std::ranges::find(from, nullptr) - from.begin()];
    compute(op, {{&local_input, 1}, get_scratch(), size, operation_->factor});
    local_input = get_scratch();
  }
  const bool is_partial_average = op == ReduceOp::average && !transfer.divides_average;
  if (op == ReduceOp::premultiplied_sum || is_partial_average) op = ReduceOp::sum;
  compute(op, {inputs, output, size, static_cast<double>(context_.size()), nullptr, refill_});
}

std::byte* Step::get_scratch() {
  scratch_.resize(get_chunk_bytes());
  return scratch_.data();
}

}  // namespace unisono
