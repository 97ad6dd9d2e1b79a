#include "status/job_query.hpp"

#include <list>
#include <set>

#include "base/text.hpp"
#include "diagnostics/job_registry.hpp"
#include "net/connector.hpp"
#include "os/process/process_supervisor.hpp"

namespace unisono::cli {
namespace {

constexpr Millis query_timeout{2000};

class StatusQuery {
 public:
  StatusQuery(os::Poller& poller, const tcp::Routes& routes, const tcp::Credentials& credentials,
              int rank)
      : dialer_(poller, routes, credentials, rank, Clock::now(), [this](auto connection) {
          if (connection_) return;
          connection_ = std::move(connection);
          connection_->set_ready_callback([this] { read_report(); });
          connection_->set_interest(os::Interest::read);
        }) {}

  void process_timers() {
    if (!connection_) dialer_.process_timers(Clock::now());
  }

  [[nodiscard]] bool is_done() const {
    return is_end_of_stream_ || has_exited() || dialer_.has_any_ended(tcp::Dialer::State::rejected);
  }

  [[nodiscard]] nlohmann::json get_report() const {
    auto report = nlohmann::json::parse(report_text_, nullptr, false);
    if (report.is_object()) {
      report["state"] = report.at("pending").empty() ? "outside" : "waiting";
      return report;
    }
    if (connection_ || dialer_.is_awaiting_answer())
      return {{"state", "silent"}, {"problem", "does not answer: stopped, or in a debugger"}};
    if (has_exited()) return {{"state", "exited"}, {"problem", "has exited"}};
    return {{"state", "unreachable"},
            {"problem", "cannot be reached at " + dialer_.describe_attempts()}};
  }

 private:
  [[nodiscard]] bool has_exited() const {
    return !connection_ && dialer_.have_all_ended(tcp::Dialer::State::refused);
  }

  void read_report() {
    std::array<std::byte, 16 * KiB> buffer{};
    os::IoResult count;
    while ((count = connection_->get_socket().receive(buffer)).value_or(0) != 0)
      report_text_ += to_string_view({buffer.data(), *count});
    is_end_of_stream_ = !count;
    connection_->set_interest(is_end_of_stream_ ? os::Interest::none : os::Interest::read);
  }

  tcp::Dialer dialer_;
  std::unique_ptr<os::PolledSocket> connection_;
  std::string report_text_;
  bool is_end_of_stream_ = false;
};

// The ranks that others wait for, and that have no pending operation themselves.
std::set<int> find_blocking_ranks(const nlohmann::json& ranks) {
  std::set<int> blocking_ranks;
  for (const auto& rank : ranks) {
    for (const auto& call : rank.value("pending", nlohmann::json::array())) {
      for (const int peer : call.at("waiting_for")) {
        if (ranks.at(peer).at("state") != "waiting") blocking_ranks.insert(peer);
      }
    }
  }
  return blocking_ranks;
}

nlohmann::json query_job(const JobRegistry::Job& job) {
  tcp::KeyRing keys(tcp::KeyPair(job.private_key), job.salt);
  const auto credentials = tcp::get_status_credentials(keys, job.key_owner, job.encryption);
  os::Poller poller;
  std::list<StatusQuery> queries;
  for (int rank = 0; rank < std::ssize(job.ranks); ++rank) {
    keys.add_peer(rank, job.ranks[rank].public_key);
    queries.emplace_back(poller, job.ranks[rank].routes, credentials, rank);
  }
  for (const Instant deadline = deadline_after(query_timeout); Clock::now() < deadline;
       poller.wait(tick_interval)) {
    for (StatusQuery& query : queries) query.process_timers();
    if (std::ranges::all_of(queries, &StatusQuery::is_done)) break;
  }

  auto ranks = nlohmann::json::array();
  for (const StatusQuery& query : queries) {
    const auto& rank = job.ranks[ranks.size()];
    auto entry = query.get_report();
    entry.update({{"rank", ranks.size()}, {"pid", rank.process_id}, {"host", rank.host_name}});
    ranks.push_back(std::move(entry));
  }
  return {{"id", format_text("{:016x}", job.id)},
          {"held_up_by", find_blocking_ranks(ranks)},
          {"ranks", ranks}};
}

}  // namespace

nlohmann::json query_jobs() {
  os::raise_descriptor_limit();
  auto jobs = nlohmann::json::array();
  const auto has_exited = [](const nlohmann::json& rank) { return rank.at("state") == "exited"; };
  for (const auto& entry : JobRegistry::list_running_jobs()) {
    auto job = query_job(entry);
    // A forked child can keep the registry entry of a dead rank locked.
    if (!std::ranges::all_of(job["ranks"], has_exited)) jobs.push_back(std::move(job));
  }
  return jobs;
}

}  // namespace unisono::cli
