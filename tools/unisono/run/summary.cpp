#include "run/summary.hpp"

#include <map>
#include <ranges>

#include "base/text.hpp"

namespace unisono::cli {
namespace {

// Returns one report for each rank, which spans all of that rank's endpoints.
std::vector<RankStatistics> merge_reports(const std::vector<RankStatistics>& reports) {
  std::map<int, RankStatistics> totals;
  for (const RankStatistics& report : reports) {
    const auto [entry, is_first] = totals.emplace(report.rank, report);
    if (is_first) continue;
    RankStatistics& total = entry->second;
    total.call_count += report.call_count;
    total.wait_duration += report.wait_duration;
    total.start_time = std::min(total.start_time, report.start_time);
    total.end_time = std::max(total.end_time, report.end_time);
  }
  return std::ranges::to<std::vector>(std::views::values(totals));
}

double compute_wait_percent(const RankStatistics& report) {
  const std::chrono::duration<double> lifetime = report.end_time - report.start_time;
  return lifetime.count() <= 0 ? 0 : std::min(100 * (report.wait_duration / lifetime), 100.0);
}

}  // namespace

std::string format_summary(const std::vector<RankStatistics>& reports, int world_size) {
  const std::vector<RankStatistics> ranks = merge_reports(reports);
  if (ranks.empty())
    return format_text("none of the {} ranks reported a Unisono group with peers.", world_size);
  std::uint64_t call_count = 0;
  double percent_sum = 0;
  for (const RankStatistics& rank : ranks) {
    call_count += rank.call_count;
    percent_sum += compute_wait_percent(rank);
  }
  const bool uses_shm = std::ranges::any_of(reports, &RankStatistics::uses_shm);
  const bool uses_tcp = std::ranges::any_of(reports, &RankStatistics::uses_tcp);
  const bool is_uniform = std::ranges::count(ranks, ranks[0].call_count,
                                             &RankStatistics::call_count) == std::ssize(ranks);
  if (is_uniform) call_count = ranks[0].call_count;
  // The other ranks wait for the slowest, so it waits least.
  const RankStatistics slowest = std::ranges::min(ranks, {}, compute_wait_percent);
  return format_text(
      "{}{} ranks over {}, {} call{} {}. They waited {:.0f}% of the time, and the slowest, rank "
      "{}, waited {:.0f}%.",
      std::ssize(ranks) == world_size ? "" : format_text("{} of ", ranks.size()), world_size,
      uses_shm && uses_tcp ? "shm+tcp" : (uses_shm ? "shm" : "tcp"), call_count,
      call_count == 1 ? "" : "s", is_uniform ? "each" : "in total",
      percent_sum / static_cast<double>(ranks.size()), slowest.rank, compute_wait_percent(slowest));
}

}  // namespace unisono::cli
