#include "diagnostics/flight_recorder.hpp"

#include "base/text.hpp"

namespace unisono {
namespace {

// A rank that is killed loses at most this much of its trace.
constexpr Millis flush_interval{250};
constexpr std::size_t flush_record_count = 4096;

}  // namespace

std::string OperationRecord::describe() const {
  if (!is_message()) return signature.describe(sequence);
  return format_text("{} ({} bytes {} {}, {})", get_call_name(signature.kind), signature.extent,
                     signature.kind == CallKind::send ? "to" : "from",
                     signature.root < 0 ? "any rank" : format_text("rank {}", signature.root),
                     describe_tag(tag));
}

void FlightRecorder::append_to_trace(OperationRecord& record, Instant start_time) {
  record.end_time = Clock::now();
  // `start_time` is unset if the operation failed while it was queued.
  record.start_time = start_time == Instant{} ? record.end_time : start_time;
  unflushed_.push_back(record);
  if (unflushed_.size() >= flush_record_count) send_records();
}

void FlightRecorder::advance_to(Instant now) {
  now_ = now;
  if (!unflushed_.empty() && now - flushed_at_ >= flush_interval) send_records();
}

void FlightRecorder::flush() {
  if (sink_) std::exchange(sink_, nullptr)(std::exchange(unflushed_, {}), /*is_last=*/true);
}

void FlightRecorder::send_records() {
  if (sink_) sink_(unflushed_, /*is_last=*/false);
  unflushed_.clear();
  flushed_at_ = now_;
}

std::vector<OperationRecord> FlightRecorder::get_recent_records() const {
  std::vector<OperationRecord> records;
  const std::size_t first = record_count_ - std::min(record_count_, ring_.size());
  for (std::size_t i = first; i < record_count_; ++i) records.push_back(ring_[i % ring_.size()]);
  return records;
}

}  // namespace unisono
