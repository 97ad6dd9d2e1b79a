// The primitives that algorithms are made of.
//
// An algorithm adds transfers and awaits the Step. They advance together, one chunk at a time,
// until all are complete. Between two ranks, transfers match in step order, so a step may have at
// most one transfer to and one from each peer. A zero-byte transfer still sends a frame.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "collectives/kernel_runner.hpp"
#include "protocol/group_context.hpp"

namespace unisono {

/// A view of one or more ranks. It need only outlive the call that it is passed to.
struct Ranks : std::span<const int> {
  Ranks() = default;
  // NOLINTBEGIN(*-explicit-constructor)
  Ranks(std::span<const int> ranks) : std::span<const int>(ranks) {}
  Ranks(const std::vector<int>& ranks) : std::span<const int>(ranks) {}
  Ranks(const std::array<int, 2>& ranks) : std::span<const int>(ranks) {}
  Ranks(const int& rank) : std::span<const int>(&rank, 1) {}
  // NOLINTEND(*-explicit-constructor)
};

/// The position of a step in a multi-step reduction.
struct Stage {
  bool is_first = true;  // The operand is the raw input, so the factor has not been applied.
  bool is_last = true;   // The step produces the final result, so it divides an average.
};

class Step : public FrameStack, public KernelRunner {
 public:
  struct Reduce {
    Ranks from;  // In reduction order. The local rank denotes `local_input`.
    ConstBytes local_input;
    std::byte* output = nullptr;
    Ranks to = {};  // The ranks that the result is sent to.
    Stage stage = {};
  };

  explicit Step(GroupContext& context)
      : KernelRunner(context.get_resources().thread_pool),
        context_(context),
        inputs_(static_cast<std::size_t>(context.size())) {}

  [[nodiscard]] std::size_t get_chunk_bytes() const {
    return context_.get_membership().chunk_bytes;
  }

  /// `copy`, if not null, also receives the data, while it is in the cache.
  void send(Ranks to, ConstBytes data, std::byte* copy = nullptr);
  /// Sends this rank's operand of a reduction.
  void contribute(Ranks to, ConstBytes local_input, Stage stage = {});
  void receive(int from, Bytes into, Ranks relay_to = {});
  void reduce(const Reduce& reduce);
  /// Keeps the last transfer just behind the preceding send, whose data it overwrites.
  void order_after_send() {
    if (transfers_.size() > 1) transfers_.back().follows_send = true;
  }
  /// Declares that the last two transfers are a send to and a receive from `rank`, and that `rank`
  /// has the matching pair in this step. They may then run in lockstep and share their slots.
  void mark_exchange(int rank);

  struct Awaiter {
    [[nodiscard]] bool await_ready() const { return step.try_complete(); }
    void await_suspend(std::coroutine_handle<> algorithm) const { step.waiter_ = algorithm; }
    void await_resume() const {}
    Step& step;
  };
  Awaiter operator co_await() { return {*this}; }

  // For ZeroCopyCall.
  [[nodiscard]] GroupContext& get_context() const { return context_; }
  [[nodiscard]] const FrameHeader& get_header() const { return header_; }
  /// Scratch space for one input pointer per rank.
  std::span<const std::byte*> get_operands() { return inputs_; }
  /// A flow is readable if it has a chunk or an export handle for this call.
  enum class Event : std::uint8_t { readable, writable };
  /// Makes the step wait for `event` on `flow`.
  void watch_flow(Flow& flow, Event event);
  [[nodiscard]] bool has_export_handle(const Flow& flow) const {
    return is_same_call(flow.export_call, header_);
  }
  Step& yield_turn();

  // For Communicator and Watchdog.
  void begin(const Collective& operation);
  /// Whether this thread is otherwise idle, so that a step may spin briefly on a link.
  bool may_spin = false;
  /// Advances the transfers and resumes the algorithm when they complete. True on any progress.
  bool poll();
  /// Returns whether all sends are flushed, so that this process could exit without data loss.
  bool flush_sends() { return unflushed_flows_.empty() || flush_flows(); }
  /// Returns the flows that block the step. Revokes the group if one of their peers is lost.
  std::vector<Flow*> find_awaited_flows_or_revoke();
  void cancel();

 private:
  struct Transfer {
    [[nodiscard]] std::size_t get_next_size() const {
      return std::min(chunk_bytes, size - transferred_bytes);
    }

    const std::byte* local_input;
    std::byte* output;
    std::size_t size;
    std::size_t chunk_bytes;
    // Ranges of flows_. A null source is this rank.
    std::uint32_t sources_begin;
    std::uint32_t targets_begin;
    std::uint32_t targets_end;
    bool applies_factor;
    bool divides_average;
    bool is_final_output;  // It writes new output, which no later step overwrites.
    bool follows_send = false;
    bool is_complete = false;
    std::size_t transferred_bytes = 0;
  };

  void add_transfer(Ranks from, const std::byte* local_input, std::size_t size, std::byte* output,
                    Ranks to, Stage stage);
  static bool is_same_call(const FrameHeader& a, const FrameHeader& b) {
    return a.sequence == b.sequence && a.total_size == b.total_size &&
           a.root_or_tag == b.root_or_tag && a.type_bits == b.type_bits;
  }
  void require_flush(Flow& flow) {
    if (!std::exchange(flow.has_pending_flush, true)) unflushed_flows_.push_back(&flow);
  }
  bool flush_flows();
  bool poll_watched_flow();
  bool try_complete();
  void spin_on(Link& link);
  [[nodiscard]] bool is_throttled(std::size_t index) const;
  // These return whether they made progress. Errors are reported only by revoking the group.
  bool advance_all();
  bool advance_watch();
  bool advance(Transfer& transfer);
  bool advance_follower(Transfer& leader, Transfer& follower);
  bool receive_chunk(const Transfer& transfer);
  bool produce_chunk(const Transfer& transfer);

  kernels::Refill get_refill(const Transfer& leader, const Transfer& follower);
  [[nodiscard]] bool can_receive_directly(const Transfer& transfer) const;
  bool match_chunk_or_revoke(Flow& flow);
  bool verify_sources_or_revoke(const Transfer& transfer);
  void revoke_if_lost(Flow& flow);
  void reduce_chunk(const Transfer& transfer, std::byte* output);
  std::byte* get_scratch();

  [[nodiscard]] std::span<Flow* const> get_sources(const Transfer& transfer) const {
    return {flows_.data() + transfer.sources_begin, flows_.data() + transfer.targets_begin};
  }
  [[nodiscard]] std::span<Flow* const> get_targets(const Transfer& transfer) const {
    return {flows_.data() + transfer.targets_begin, flows_.data() + transfer.targets_end};
  }

  GroupContext& context_;
  Staging* slow_staging_ = nullptr;
  FrameHeader header_;
  std::coroutine_handle<> waiter_;
  std::vector<Transfer> transfers_;
  kernels::Refill refill_;          // Only within advance_follower().
  Flow* blocked_source_ = nullptr;  // The most recent source that had no chunk.
  Flow* watched_flow_ = nullptr;
  Event watched_event_ = Event::readable;
  std::size_t pending_count_ = 0;
  std::size_t bytes_this_poll_ = 0;
  std::vector<Flow*> flows_;
  std::uint32_t flow_count_ = 0;
  std::vector<Flow*> unflushed_flows_;  // To flush before the operation completes.
  std::vector<const std::byte*> inputs_;
  std::vector<std::byte> scratch_;
};

}  // namespace unisono
