// The checks of `unisono doctor` that run on every rank of a job.
#include <array>

#include "base/text.hpp"
#include "base/time.hpp"
#include "bench/bench_case.hpp"
#include "doctor/doctor.hpp"
#include "os/system.hpp"

namespace unisono::cli {
namespace {

constexpr Millis pair_timeout{60'000};

Json measure_pair(Group pair) {
  try {
    BenchCase bulk(pair, "send_receive", DataType::uint8, MiB);
    bulk.verify_result();
    // A call is a round trip.
    const double latency =
        BenchCase(pair, "send_receive", DataType::uint8, 8).measure_median_microseconds(0.01) / 2;
    const double bandwidth = 2 * static_cast<double>(MiB) / bulk.measure_median_microseconds(0.01);
    return {{"route", pair.route(1 - pair.rank())},
            {"latency_us", latency},
            {"megabytes_per_s", bandwidth}};
  } catch (const Error& error) {
    return {{"error", error.what()}};
  }
}

}  // namespace

// All ranks visit the pairs in the same order, so none is in two at once. The results pass through
// the store, since some ranks may have no link to rank 0.
void check_pairs(Json& report, const Rendezvous& rendezvous) {
  const Millis timeout = pair_timeout * rendezvous.size;
  const Group world(*rendezvous.store, rendezvous.rank, rendezvous.size,
                    {.timeout = timeout, .require_links = false});
  Json local_report = {{"process", os::describe_process()},
                       {"pairs", Json::array()},
                       {"problems", report["problems"]}};
  for (int peer = 0; peer < rendezvous.size; ++peer) {
    if (peer == rendezvous.rank) continue;
    const std::array ranks{std::min(rendezvous.rank, peer), std::max(rendezvous.rank, peer)};
    Json pair = {{"ranks", ranks}};
    pair.update(measure_pair(world.subgroup(ranks)));
    if (rendezvous.rank < peer) local_report["pairs"].push_back(pair);
  }
  rendezvous.store->set(format_text("doctor/{}", rendezvous.rank),
                        local_report.dump(-1, ' ', false, Json::error_handler_t::replace));
  if (rendezvous.rank != 0) return;

  for (int rank = 0; rank < rendezvous.size; ++rank) {
    const auto text = rendezvous.store->get(format_text("doctor/{}", rank), timeout);
    if (!text) throw_error(ErrorKind::timeout, "rank {} has not reported", rank);
    const Json peer_report = Json::parse(*text);
    report["ranks"].push_back(peer_report["process"]);
    for (const Json& problem : rank == 0 ? Json::array() : peer_report["problems"]) {
      add_problem(report,
                  format_text("on rank {}: {}", rank, problem["problem"].get<std::string>()),
                  problem["fix"].get<std::string>());
    }
    for (const Json& pair : peer_report["pairs"]) {
      report["pairs"].push_back(pair);
      if (!pair.contains("error")) continue;
      add_problem(
          report,
          format_text("ranks {} and {} cannot connect: {}", rank, pair["ranks"][1].get<int>(),
                      pair["error"].get<std::string>()),
          "open a range of ports on either host and name it in UNISONO_PORTS; if the addresses "
          "are wrong, set UNISONO_INTERFACE or, behind NAT, UNISONO_ADDRESS");
    }
  }
}

}  // namespace unisono::cli
