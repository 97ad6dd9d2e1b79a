#include "transport/tcp/stream_tuner.hpp"

#include <map>

#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

struct ModelLink {
  double stream_rate;  // Bytes per second, of one connection or one core.
  double total_rate;
  bool blocks_sender = true;
  bool has_idle_cores = false;
  int max_ready_count = 8;
};

// Sends 32 GiB, and returns the share of the frames that each stream count carried.
std::map<int, double> run_tuner(const ModelLink& link) {
  constexpr std::size_t frame_bytes = 256 * KiB;
  constexpr int frame_count = 1 << 17;
  tcp::StreamTuner tuner;
  std::map<int, double> shares;
  Instant now = Clock::now();
  for (int frame = 0; frame < frame_count; ++frame) {
    const int count = std::min(tuner.get_stream_count(), link.max_ready_count);
    const double seconds = frame_bytes / std::min(count * link.stream_rate, link.total_rate);
    now += std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
    tuner.record_frame({frame_bytes, now, link.blocks_sender, link.has_idle_cores, count});
    shares[count] += 1.0 / frame_count;
  }
  return shares;
}

TEST(StreamTuner, SelectsTheFewestStreamsThatFillTheLink) {
  EXPECT_GT(run_tuner({.stream_rate = 1e9, .total_rate = 125e6})[1], 0.98);
  EXPECT_GT(run_tuner({.stream_rate = 40e6, .total_rate = 125e6})[4], 0.9);
  EXPECT_GT(run_tuner({.stream_rate = 40e6, .total_rate = 1e9})[8], 0.98);
  EXPECT_GT(run_tuner({.stream_rate = 40e6, .total_rate = 1e9, .max_ready_count = 2})[2], 0.98);
}

TEST(StreamTuner, AddsStreamsForAnUnblockedSenderOnlyIfCoresAreIdle) {
  ModelLink link{.stream_rate = 2e9, .total_rate = 4e9, .blocks_sender = false};
  EXPECT_EQ(run_tuner(link).size(), 1U);
  link.has_idle_cores = true;
  EXPECT_GT(run_tuner(link)[2], 0.9);
}

}  // namespace
}  // namespace unisono::testing
