// What a rank writes to the store of `unisono run`: the peer that caused its failure, since that
// peer can exit later than this rank, and its statistics for the launcher's summary.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/time.hpp"
#include "config/settings.hpp"

namespace unisono {

/// Covers the lifetime of one endpoint. A rank reports one for each time that it initializes.
struct RankStatistics {
  /// Each report is appended to the value of this key.
  static constexpr const char* key = "unisono/statistics";

  [[nodiscard]] std::string encode() const;
  static std::vector<RankStatistics> decode_all(std::string_view data);

  int rank = 0;  // The launcher rank.
  bool uses_shm = false;
  bool uses_tcp = false;
  std::uint64_t call_count = 0;
  Clock::duration wait_duration = {};
  Instant start_time = {};  // Comparable only between reports of the same rank.
  Instant end_time = {};
};

struct LauncherReporter {
  /// Connects to the launcher, so that a report does not have to.
  static LauncherReporter connect(const Settings& settings);
  static std::string get_root_cause_key(int rank);

  /// This process's launcher rank, or -1 unless the launcher is `unisono run`.
  int rank = -1;
  /// `failed_rank` is a launcher rank. Never throws or blocks, and the request reaches the launcher
  /// even if the process exits immediately. Calls after the first are ignored.
  std::function<void(int failed_rank)> report_root_cause = nullptr;
  /// Waits briefly for the launcher's reply. Must not run concurrently with `report_root_cause`.
  std::function<void(const RankStatistics&)> report_statistics = nullptr;
};

}  // namespace unisono
