#include "doctor/doctor.hpp"

#include <iostream>

#include "base/bytes.hpp"
#include "base/text.hpp"
#include "color.hpp"
#include "commands.hpp"

namespace unisono::cli {
namespace {

// A JSON string becomes its text, without quotes.
std::string to_text(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

template <class... Args>
void print_row(std::string_view label, std::format_string<Args...> format, Args&&... args) {
  std::cout << format_text("{:<15}{}\n", label, format_text(format, std::forward<Args>(args)...));
}

void print_report(Json& report) {
  print_row("Unisono", "{} on {}: {} cores, {} kernels", to_text(report["version"]),
            to_text(report["host"]), to_text(report["cores"]),
            to_text(report["vector_instructions"]));
  if (Json& launcher = report["launcher"]; !launcher.is_null()) {
    print_row("Launcher", "{} ({}): rank {} of {}", to_text(launcher["name"]),
              to_text(launcher["reason"]), to_text(launcher["rank"]),
              to_text(launcher["world_size"]));
  }
  print_row("PyTorch", "{}", to_text(report["torch"]["summary"]));
  for (Json& entry : report["torch"]["devices"])
    print_row("Device", "{}", to_text(entry["summary"]));
  for (Json& entry : report["interfaces"]) {
    print_row("Interface", "{} {}{}", to_text(entry["name"]), to_text(entry["address"]),
              entry["offered"] == true ? ", offered to other hosts" : "");
  }
  Json& memory = report["shared_memory"];
  const auto get_mebibytes = [&](const char* key) { return memory[key].get<double>() / MiB; };
  const std::string free_space =
      memory["free_bytes"].is_null()
          ? ""
          : format_text(", {:.0f} MiB free", get_mebibytes("free_bytes"));
  print_row("Shared memory", "{}; {:.1f} MiB per rank{}",
            memory["works"] == true ? "works" : "FAILS", get_mebibytes("bytes_per_rank"),
            free_space);
  for (Json& test : report["self_test"]) {
    print_row("Self-test", "{}: {}", to_text(test["transport"]),
              test["passed"] == true ? format_text("passed; all_reduce takes {:.1f} us",
                                                   test["all_reduce_us"].get<double>())
                                     : "FAILED");
  }
  for (int rank = 0; const Json& process : report["ranks"])
    print_row(format_text("Rank {}", rank++), "{}", to_text(process));
  for (Json& pair : report["pairs"]) {
    const auto label =
        format_text("Pair {}-{}", to_text(pair["ranks"][0]), to_text(pair["ranks"][1]));
    if (pair.contains("error")) {
      print_row(label, "CANNOT CONNECT");
    } else {
      print_row(label, "{}: {:.1f} us, {:.0f} MB/s", to_text(pair["route"]),
                pair["latency_us"].get<double>(), pair["megabytes_per_s"].get<double>());
    }
  }
  if (report["problems"].empty())
    std::cout << apply_color("\nNo problems found.\n", Color::green, os::standard_output);
  for (Json& entry : report["problems"]) {
    std::cout << format_text("\n{} {}\n    Fix: {}\n",
                             apply_color("Problem:", Color::red, os::standard_output),
                             to_text(entry["problem"]), to_text(entry["fix"]));
  }
}

}  // namespace

int run_doctor(ArgumentList arguments) {
  bool json = false;
  CLI::App app(
      "Checks this host and suggests a fix for each problem. Exits with 1 if there is one.",
      "unisono doctor");
  app.add_flag("--json", json, "Print the report as JSON");
  app.footer(
      "Run as a job under any launcher, it also measures each pair of ranks:\n"
      "  unisono run -n 2 --nnodes 2 --master node-a:29500 unisono doctor");
  parse_arguments(app, arguments);

  Json report = {{"version", UNISONO_VERSION}, {"problems", Json::array()}};
  const int world_size = check_launcher(report);
  const bool is_reporter = world_size == 1 || report["launcher"]["rank"] == 0;
  if (is_reporter) check_torch(report);  // First, since it must start before any thread.
  check_host(report);
  try {
    if (world_size > 1)
      check_pairs(report, Rendezvous::join({}, {.timeout = std::chrono::minutes(5)}));
  } catch (const Error& error) {
    if (!is_reporter) throw;
    add_problem(report, error.what(), "check that every rank starts, and can reach rank 0's host");
  }
  if (!is_reporter) return 0;
  Rendezvous::linger(std::chrono::seconds(5));
  if (json) {
    std::cout << report.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
  } else {
    print_report(report);
  }
  return report["problems"].empty() ? 0 : 1;
}

}  // namespace unisono::cli
