// Copies payloads into slots, with cached or streaming stores, whichever is faster.
//
// The cache lines of a pooled slot are still in the caches of its last readers. Between cores that
// share a cache, invalidating them is cheap. Across the dies or sockets of a server, streaming
// stores are up to three times as fast. A virtual machine hides the topology and may change it at
// any time, so both kinds are timed periodically on a sample of the data.
#pragma once

#include <optional>

#include "kernels/copy.hpp"
#include "transport/link.hpp"

namespace unisono {

class SlotWriter {
 public:
  struct Readers {
    bool requires_slot;  // Whether any of their links requires_slots.
    Link* only_link;     // Null if there are several.
  };

  explicit SlotWriter(Transport& transport) : transport_(transport) {}

  /// Reserves a slot if `readers` need one, fills it from the pointer that `produce()` returns, and
  /// returns `send(payload)`. If the pool is full, it calls neither and returns false.
  template <class Produce, class Copy, class Send>
  bool try_send(Readers readers, std::size_t size, Produce produce, Copy copy, Send send) {
    const bool needs_slot = readers.requires_slot && size > max_inline_bytes;
    Link* const link = needs_slot ? readers.only_link : nullptr;
    std::byte* slot = link != nullptr ? link->get_pair_slot(size) : nullptr;
    const bool is_pooled = needs_slot && slot == nullptr;
    if (is_pooled) slot = transport_.reserve_slot(size);
    if (needs_slot && slot == nullptr) return false;
    const std::byte* payload = produce();
    if (needs_slot) fill_slot(slot, is_pooled, payload, size, copy);
    return send(needs_slot ? slot : payload);
  }

 private:
  /// `copy` is like kernels::copy().
  template <class Copy>
  void fill_slot(std::byte* slot, bool is_pooled, const std::byte* payload, std::size_t size,
                 Copy copy) {
    using enum kernels::StoreHint;
    if (!is_pooled) return copy(slot, payload, size, cached);
    bytes_since_trial_ += size;
    const bool is_trial_due = bytes_since_trial_ >= trial_interval_bytes && size >= min_trial_bytes;
    const std::size_t trial_bytes = is_trial_due ? run_trial(slot, payload, size) : 0;
    copy(slot + trial_bytes, payload + trial_bytes, size - trial_bytes,
         streaming_votes_ > max_votes / 2 ? streaming : cached);
  }

  static constexpr std::size_t trial_interval_bytes = MiB;
  static constexpr std::size_t min_trial_bytes = 2 * KiB;
  static constexpr std::size_t max_trial_bytes = 8 * KiB;
  static constexpr int max_votes = 5;

  /// Returns the number of bytes copied.
  std::size_t run_trial(std::byte* slot, const std::byte* payload, std::size_t size);

  Transport& transport_;
  std::size_t bytes_since_trial_ = 0;
  std::optional<double> streaming_cost_;  // Per byte. Set between the halves of a trial.
  int streaming_votes_ = 0;  // Several are needed, since any one trial may be interrupted.
};

}  // namespace unisono
