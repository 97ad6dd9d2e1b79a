#include "transport/tcp/stream_tuner.hpp"

#include <utility>

#include "config/settings.hpp"

namespace unisono::tcp {
namespace {

// Enough to fill a connection's buffers and to end its slow start.
constexpr std::size_t warmup_bytes_per_stream = 8 * MiB;
constexpr std::size_t sample_bytes_per_stream = 16 * MiB;
constexpr Millis min_sample_duration{200};
// A longer pause between two frames is the program's, not the link's.
constexpr Millis max_frame_interval{500};
constexpr double min_speedup = 1.15;

}  // namespace

void StreamTuner::record_frame(const Frame& frame) {
  const auto interval = std::min<Clock::duration>(
      frame.time - std::exchange(last_frame_at_, frame.time), max_frame_interval);
  const auto stream_count = static_cast<std::size_t>(stream_count_);
  if (frame.ready_count < stream_count_) return;
  if (warmup_bytes_ < stream_count * warmup_bytes_per_stream) {
    warmup_bytes_ += frame.size;
    return;
  }
  sample_.bytes += frame.size;
  sample_.duration += interval;
  if (frame.was_blocked) sample_.blocked_duration += interval;
  if (sample_.bytes >= stream_count * sample_bytes_per_stream &&
      sample_.duration >= min_sample_duration)
    evaluate_sample(std::exchange(sample_, {}), frame.has_idle_cores);
}

void StreamTuner::evaluate_sample(const Sample& sample, bool has_idle_cores) {
  const double rate =
      static_cast<double>(sample.bytes) / std::chrono::duration<double>(sample.duration).count();
  const auto baseline_rate = std::exchange(baseline_rate_, std::nullopt);
  if (baseline_rate && rate < min_speedup * *baseline_rate) {
    stream_count_ /= 2;
    // Exponential backoff, since the load of the network may change.
    skipped_sample_count_ = 16 << std::min(2 * failed_trial_count_++, 8);
    return;
  }
  if (skipped_sample_count_ > 0) {
    --skipped_sample_count_;
  } else if (stream_count_ < max_stream_count &&
             (has_idle_cores || 4 * sample.blocked_duration > sample.duration)) {
    baseline_rate_ = rate;
    stream_count_ *= 2;
    warmup_bytes_ = 0;
  }
}

}  // namespace unisono::tcp
