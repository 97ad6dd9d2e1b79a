#include "protocol/slot_writer.hpp"

#include <algorithm>
#include <atomic>

namespace unisono {

// A trial times streaming stores on one slot, and cached stores on the next.
std::size_t SlotWriter::run_trial(std::byte* slot, const std::byte* payload, std::size_t size) {
  size = std::min(size, max_trial_bytes);
  const auto get_time_after_stores = [] {
    std::atomic_thread_fence(std::memory_order_seq_cst);  // Only to wait for the stores.
    return Clock::now();
  };
  const Instant start = get_time_after_stores();
  kernels::copy(slot, payload, size,
                streaming_cost_ ? kernels::StoreHint::cached : kernels::StoreHint::streaming);
  const double cost =
      static_cast<double>((get_time_after_stores() - start).count()) / static_cast<double>(size);
  if (streaming_cost_) {
    // Readers of streamed lines fetch from memory, so a tie is not enough. But the margin must be
    // small: amid cached stores, a trial shows a gain of 1.3 to 1.4 where the true one is 2.7.
    streaming_votes_ =
        std::clamp(streaming_votes_ + (cost > 1.1 * *streaming_cost_ ? 1 : -1), 0, max_votes);
    streaming_cost_.reset();
    bytes_since_trial_ = 0;
  } else {
    streaming_cost_ = cost;
  }
  return size;
}

}  // namespace unisono
