// A rank's most recent operations, for error messages, `unisono status` and traces.
#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "protocol/operation.hpp"

namespace unisono {

struct OperationRecord {
  OperationRecord() = default;
  OperationRecord(int group, const Operation& operation)
      : group_index(group), sequence(operation.sequence), signature(operation.signature) {
    if (operation.type != Operation::Type::message) return;
    const auto& message = static_cast<const Message&>(operation);
    signature.root = message.rank;
    signature.extent = message.get_size();
    tag = message.tag;
  }

  [[nodiscard]] bool is_message() const {
    return signature.kind >= CallKind::send && signature.kind <= CallKind::probe;
  }
  /// "all_reduce #3 (1024 x float32, sum)" or "send (40 bytes to rank 2, tag 0)"
  [[nodiscard]] std::string describe() const;

  int group_index = 0;  // Local to this rank, in order of creation. The world group is 0.
  int tag = 0;
  std::uint64_t sequence = 0;
  Signature signature;
  bool has_failed = false;
  Instant start_time;  // Only when tracing.
  Instant end_time;
};

/// A call that has begun and not ended.
struct PendingOperation {
  OperationRecord call;
  Millis elapsed;
  std::vector<int> awaited_ranks;  // Global ranks.
};

/// Reading the clock would slow the shortest calls by 10%, so without a trace sink each timestamp
/// is that of the last tick.
class FlightRecorder {
 public:
  /// Receives every record, in batches. It must not throw, and may block only if `is_last`.
  using Sink = std::function<void(std::span<const OperationRecord> records, bool is_last)>;

  void set_trace_sink(Sink sink) { sink_ = std::move(sink); }

  void record_start(Operation& operation) const {
    if (sink_) operation.start_time = Clock::now();
  }

  void record_end(int group, const Operation& operation) {
    OperationRecord& record = ring_[record_count_++ % ring_.size()] =
        OperationRecord(group, operation);
    record.has_failed = static_cast<bool>(operation.error);
    record.end_time = now_;
    if (sink_) append_to_trace(record, operation.start_time);
  }

  void advance_to(Instant now);
  /// Ends the trace, and waits until it is written.
  void flush();

  [[nodiscard]] Instant get_time() const { return now_; }
  [[nodiscard]] std::size_t get_record_count() const { return record_count_; }
  /// Oldest first.
  [[nodiscard]] std::vector<OperationRecord> get_recent_records() const;

 private:
  void append_to_trace(OperationRecord& record, Instant start_time);
  void send_records();

  std::array<OperationRecord, 32> ring_;
  std::size_t record_count_ = 0;
  Instant now_ = Clock::now();
  Sink sink_;
  std::vector<OperationRecord> unflushed_;
  Instant flushed_at_;
};

}  // namespace unisono
