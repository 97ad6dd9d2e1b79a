#include "diagnostics/status_report.hpp"

#include <nlohmann/json.hpp>

namespace unisono {
namespace {

constexpr std::size_t max_pending_operations = 16;
constexpr std::size_t max_awaited_ranks = 64;

nlohmann::json encode_record(const OperationRecord& call) {
  return {{"operation", get_call_name(call.signature.kind)},
          {"call", call.describe()},
          {"group", call.group_index}};
}

}  // namespace

std::string build_status_report(std::vector<PendingOperation> pending,
                                const FlightRecorder& recorder) {
  nlohmann::json report{{"pending", nlohmann::json::array()}, {"recent", nlohmann::json::array()}};
  for (PendingOperation& operation : slice(std::span(pending), 0, max_pending_operations)) {
    operation.awaited_ranks.resize(std::min(operation.awaited_ranks.size(), max_awaited_ranks));
    auto& entry = report["pending"].emplace_back(encode_record(operation.call));
    entry["seconds"] = to_seconds(operation.elapsed);
    entry["waiting_for"] = operation.awaited_ranks;
  }
  const Instant now = Clock::now();
  for (const OperationRecord& record : recorder.get_recent_records()) {
    auto& entry = report["recent"].emplace_back(encode_record(record));
    entry["seconds_ago"] = to_seconds(std::chrono::floor<Millis>(now - record.end_time));
    entry["failed"] = record.has_failed;
  }
  return report.dump();
}

}  // namespace unisono
