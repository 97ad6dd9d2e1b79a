// Selects the number of connections that carry a link's large payloads, by measurement.
//
// A sender that often has to wait may be limited by one connection's window or rate, and one that
// encrypts may be limited by one core. Either may also be limited by the network or by the peer. So
// the tuner doubles the count, and keeps the new count only if the throughput has increased.
#pragma once

#include <optional>

#include "base/bytes.hpp"
#include "base/time.hpp"

namespace unisono::tcp {

class StreamTuner {
 public:
  struct Frame {
    std::size_t size;
    Instant time;
    bool was_blocked;     // It had to wait for the socket or for credit.
    bool has_idle_cores;  // They could share the encryption.
    int ready_count;      // The most streams that it could use.
  };

  explicit StreamTuner(int stream_count = 1) : stream_count_(stream_count) {}

  void record_frame(const Frame& frame);
  [[nodiscard]] int get_stream_count() const { return stream_count_; }

 private:
  struct Sample {
    std::size_t bytes = 0;
    Clock::duration duration{};
    Clock::duration blocked_duration{};
  };

  void evaluate_sample(const Sample& sample, bool has_idle_cores);

  int stream_count_;
  Instant last_frame_at_;
  std::size_t warmup_bytes_ = 0;  // Sent since the count changed, up to the start of measurement.
  Sample sample_;
  std::optional<double> baseline_rate_;  // Set during a trial: the rate with half the streams.
  int skipped_sample_count_ = 0;         // Remaining before the next trial.
  int failed_trial_count_ = 0;
};

}  // namespace unisono::tcp
