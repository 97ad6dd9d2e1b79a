// The checks of `unisono doctor` that involve only this host.
#include <fstream>
#include <future>

#include "base/text.hpp"
#include "bench/bench_case.hpp"
#include "bootstrap/launcher_info.hpp"
#include "commands.hpp"
#include "doctor/doctor.hpp"
#include "kernels/reduce.hpp"
#include "os/private_file.hpp"
#include "os/process/process_supervisor.hpp"
#include "os/shared_memory.hpp"
#include "os/thread.hpp"
#include "transport/shm/segment.hpp"

namespace unisono::cli {
namespace {

void check_interfaces(Json& report) {
  std::vector<os::Interface> advertised;
  try {
    advertised = Settings::from_environment().get_advertised_interfaces();
  } catch (const Error& error) {
    add_problem(report, error.what(), "correct that variable, or unset it");
  }
  for (const auto& entry : os::list_interfaces()) {
    const bool is_advertised = !os::is_loopback(entry.host) &&
                               std::ranges::contains(advertised, entry.host, &os::Interface::host);
    const auto address = format_text("{}/{}", entry.host, entry.prefix_bits);
    report["interfaces"].push_back(
        {{"name", entry.name}, {"address", address}, {"offered", is_advertised}});
  }
}

void check_shared_memory(Json& report) {
  const std::size_t required_bytes = shm::Layout(os::list_usable_cores().size()).size();
  const auto free_bytes = os::SharedMemory::get_free_bytes();
  const bool is_usable = os::SharedMemory::create(required_bytes) != nullptr;
  report["shared_memory"] = {{"works", is_usable},
                             {"bytes_per_rank", required_bytes},
                             {"free_bytes", free_bytes ? Json(*free_bytes) : Json()}};
  if (!is_usable || (free_bytes && *free_bytes < 2 * required_bytes)) {
    add_problem(report,
                "too little shared memory for two ranks, so they will use TCP, which is slower",
                "free or enlarge /dev/shm; in Docker, pass --shm-size=256m");
  }
}

// Runs two ranks as threads, and returns rank 0's result.
Json run_self_test(TransportChoice transport) {
  const auto store = KeyValueStore::in_memory();
  const auto run_rank = [&](int rank) {
    Group group(*store, rank, 2, {.timeout = Millis(10'000), .transport = transport});
    BenchCase(group, "all_reduce", DataType::float32, MiB).verify_result();
    const double microseconds =
        BenchCase(group, "all_reduce", DataType::float32, 64).measure_median_microseconds(0.02);
    return Json{
        {"transport", group.transport()}, {"passed", true}, {"all_reduce_us", microseconds}};
  };
  auto peer = os::start_async([&] { return run_rank(1); });
  Json result = run_rank(0);
  static_cast<void>(peer.get());  // Rethrows rank 1's exception.
  return result;
}

}  // namespace

int check_launcher(Json& report) {
  try {
    const LauncherInfo launcher = LauncherInfo::detect();
    report["launcher"] = {{"name", launcher.launcher},
                          {"reason", launcher.reason},
                          {"rank", launcher.rank},
                          {"world_size", launcher.size}};
    return launcher.size;
  } catch (const Error& error) {
    add_problem(report, error.what(), "correct the launcher's variables");
    return 1;
  }
}

void check_host(Json& report) {
  report["host"] = os::get_host_name();
  report["cores"] = os::get_usable_core_count();
  report["vector_instructions"] = kernels::list_instruction_sets().front();
  check_interfaces(report);
  check_shared_memory(report);
  for (const auto transport : {TransportChoice::automatic, TransportChoice::tcp}) {
    try {
      report["self_test"].push_back(run_self_test(transport));
    } catch (const Error& error) {
      report["self_test"].push_back(
          {{"transport", transport == TransportChoice::tcp ? "tcp" : "auto"}, {"passed", false}});
      add_problem(report, format_text("the self-test failed: {}", error.what()),
                  "fix any problem above; then check that loopback is up and not firewalled");
    }
  }
}

// Python writes its result to a file, so that output from its imports cannot corrupt it.
void check_torch(Json& report) {
  const auto result_path = os::get_temporary_path("doctor-" + os::generate_random_hex(16));
  const std::string python = find_python();
  try {
    os::write_private_file(result_path, "", os::IfExists::replace);
    os::ProcessSupervisor supervisor;
    supervisor.spawn({python, "-m", "unisono._doctor", os::to_utf8(result_path)}, {});
    const Instant deadline = deadline_after(std::chrono::minutes(2));
    while (supervisor.get_exited_indices().empty() && !supervisor.get_stop_status() &&
           Clock::now() < deadline)
      supervisor.wait(Millis(1000));
  } catch (const Error&) {
    // Python is not installed, so there is no result.
  }
  const Json result = Json::parse(std::ifstream(result_path), nullptr, false);
  std::error_code ignored;
  std::filesystem::remove(result_path, ignored);
  if (!result.is_object()) {
    report["torch"] = {{"python", python},
                       {"summary", "not checked, since the unisono package is not in " + python}};
    return;
  }
  report["torch"] = result["torch"];
  for (const Json& problem : result["problems"]) report["problems"].push_back(problem);
}

}  // namespace unisono::cli
