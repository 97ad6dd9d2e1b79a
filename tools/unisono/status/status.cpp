// `unisono status`: prints the state of each rank of the user's running jobs.
#include <iostream>
#include <thread>

#include "base/text.hpp"
#include "base/time.hpp"
#include "commands.hpp"
#include "status/job_query.hpp"

namespace unisono::cli {
namespace {

std::string describe_call(const nlohmann::json& call) {
  const int group = call.at("group");
  return call.at("call").get<std::string>() +
         (group == 0 ? "" : format_text(" in group {}", group));
}

std::vector<std::string> describe_activity(const nlohmann::json& rank) {
  if (rank.contains("problem")) return {rank.at("problem").get<std::string>()};
  std::vector<std::string> lines;
  for (const nlohmann::json& call : rank.at("pending")) {
    const auto awaited = call.at("waiting_for").get<std::vector<int>>();
    lines.push_back(format_text("{} for {:.1f} s{}", describe_call(call),
                                call.at("seconds").get<double>(),
                                awaited.empty() ? "" : ", waiting for " + format_ranks(awaited)));
  }
  if (!lines.empty()) return lines;
  if (rank.at("recent").empty()) return {"no call yet"};
  const nlohmann::json& last = rank.at("recent").back();
  return {format_text("no call for {:.1f} s, since {}{}", last.at("seconds_ago").get<double>(),
                      describe_call(last), last.at("failed").get<bool>() ? ", which failed" : "")};
}

std::string format_table(const nlohmann::json& jobs) {
  if (jobs.empty()) return "No job of yours has a rank on this host.\n";
  std::string text;
  for (const nlohmann::json& job : jobs) {
    const nlohmann::json& ranks = job.at("ranks");
    std::size_t host_width = 4;
    for (const nlohmann::json& rank : ranks)
      host_width = std::max(host_width, rank.at("host").get<std::string>().size());
    const auto append_row = [&](const std::string& rank, const std::string& host,
                                const std::string& pid, const std::string& activity) {
      text += format_text("  {:>4}  {:{}}  {:>7}  {}\n", rank, host, host_width, pid, activity);
    };
    text += format_text("{}Job {}, {} ranks\n", text.empty() ? "" : "\n",
                        job.at("id").get<std::string>(), ranks.size());
    append_row("rank", "host", "pid", "activity");
    for (const nlohmann::json& rank : ranks) {
      const auto lines = describe_activity(rank);
      append_row(rank.at("rank").dump(), rank.at("host"), rank.at("pid").dump(), lines[0]);
      for (const auto& line : std::span(lines).subspan(1)) append_row("", "", "", line);
    }
    if (const auto blocking_ranks = job.at("held_up_by").get<std::vector<int>>();
        !blocking_ranks.empty())
      text += format_text("  Blocked by {}.\n", format_ranks(blocking_ranks));
  }
  return text;
}

}  // namespace

int run_status(ArgumentList arguments) {
  CLI::App app(
      "Shows each rank's pending operations in your running jobs, and the ranks it waits for.",
      "unisono status");
  app.footer("Examples:\n  unisono status\n  unisono status --watch\n  unisono status --json");
  bool json = false;
  bool watch = false;
  app.add_flag("--json", json, "Print one line of JSON, including each rank's recent calls");
  app.add_flag("--watch", watch, "Refresh every second, until Ctrl-C");
  parse_arguments(app, arguments);

  while (true) {
    const Instant next_refresh = deadline_after(std::chrono::seconds(1));
    const nlohmann::json jobs = query_jobs();
    if (json) {
      std::cout << nlohmann::json{{"jobs", jobs}}.dump(-1, ' ', false,
                                                       nlohmann::json::error_handler_t::replace)
                << '\n';
    } else {
      std::cout << format_table(jobs) << (watch ? "\n" : "");
    }
    if (!std::cout.flush() || !watch) return 0;
    std::this_thread::sleep_until(next_refresh);
  }
}

}  // namespace unisono::cli
