// `unisono bench`: parses the options and prints the table.
#include <iostream>

#include "base/bytes.hpp"
#include "base/text.hpp"
#include "bench/bench_case.hpp"
#include "commands.hpp"
#include "os/system.hpp"
#include "run/job.hpp"

namespace unisono::cli {
namespace {

constexpr std::size_t max_size_bytes = 64 * KiB * MiB;
constexpr const char* as_rank_flag = "--as-rank";

// CLI::AsSizeValue rejects "1.5K" and reads "010" as octal, so it gets only the unit.
std::string convert_size_to_bytes(const std::string& argument) {
  const std::string size(trim(argument));
  const auto digit_count = std::min(size.find_first_not_of("0123456789."), size.size());
  std::string unit(digit_count == size.size() ? "B" : trim(size).substr(digit_count));
  try {
    double number = 0;
    if (CLI::detail::isalpha(CLI::detail::trim(unit)) && CLI::AsSizeValue(false)(unit).empty() &&
        CLI::detail::lexical_cast(size.substr(0, digit_count), number)) {
      number *= std::stod(unit);
      if (number <= max_size_bytes) return std::to_string(static_cast<std::size_t>(number));
    }
  } catch (const CLI::ValidationError&) {
    // The unit is unknown. CLI11's message would list units that exceed max_size_bytes.
  }
  throw CLI::ValidationError(format_text(
      "'{}' is not a size; expected bytes, or a number with K, M or G, up to 64G", argument));
}

// Returns a transform that maps allreduce and All-Reduce, for example, to the choice all_reduce.
auto make_choice_transform(const char* noun, const std::vector<std::string>& choices) {
  return [=](std::string argument) {
    const CLI::IsMember is_member(choices, CLI::ignore_underscore, [](std::string name) {
      std::erase(name, '-');
      return normalize(name);
    });
    if (is_member(argument).empty()) return argument;
    throw CLI::ValidationError(
        format_text("unknown {} '{}'; choose from {:n:s}", noun, argument, choices));
  };
}

struct BenchPlan {
  std::vector<std::string> operations{bench_operations.begin(), bench_operations.begin() + 5};
  std::vector<std::size_t> sizes{64, 4 * KiB, 64 * KiB, MiB, 25 * MiB};
  std::string type = "float32";
  double seconds = 0.2;
  bool csv = false;
};

void run_plan(const BenchPlan& plan) {
  Group group = Group::from_environment();
  const auto print_row = [&](const auto&... cells) {
    if (group.rank() != 0) return;
    std::cout << (plan.csv ? format_text("{},{},{},{},{},{},{}\n", cells...)
                           : format_text("{:<15}{:<9}{:>11}{:>7}{:>11}{:>13}{:>10}\n", cells...))
              << std::flush;
  };
  print_row("op", "dtype", "bytes", "ranks", "transport", "median_us", "gb_per_s");
  for (const auto& operation : plan.operations) {
    for (const std::size_t size : plan.sizes) {
      BenchCase cell(group, operation, *parse_data_type(plan.type), size);
      cell.verify_result();
      const double microseconds = cell.measure_median_microseconds(plan.seconds);
      print_row(
          operation, plan.type, cell.get_byte_count(), group.size(), group.transport(),
          format_text("{:.3f}", microseconds),
          format_text("{:.2f}", static_cast<double>(cell.get_byte_count()) / microseconds / 1e3));
      if (operation == "barrier") break;
    }
  }
}

}  // namespace

int run_bench(ArgumentList arguments) {
  BenchPlan plan;
  int rank_count = 0;
  std::vector<std::string> types(number_type_count);
  for (int i = 0; i < number_type_count; ++i) types[i] = name_of(static_cast<DataType>(i));
  CLI::App app("Verifies the results of the collectives, then times the C++ API on heap buffers.",
               "unisono bench");
  app.add_option("-n", rank_count, "Number of ranks to start. Omit it under a launcher")
      ->check(CLI::Range(1, max_ranks));
  app.add_option("--ops", plan.operations, format_text("Any of {:n:s}", bench_operations))
      ->delimiter(',')
      ->transform(
          make_choice_transform("operation", {bench_operations.begin(), bench_operations.end()}));
  app.add_option("--sizes", plan.sizes, "Sizes of a rank's larger buffer, in bytes; K is 1024")
      ->delimiter(',')
      ->transform(convert_size_to_bytes)
      ->type_name("SIZE")
      ->default_str("64,4K,64K,1M,25M");
  app.add_option("--dtype", plan.type, "Element type")
      ->transform(make_choice_transform("type", types))
      ->capture_default_str();
  app.add_option("--seconds", plan.seconds, "Time to measure each operation at each size")
      ->check(CLI::Range(0.0, 3600.0))
      ->capture_default_str();
  app.add_flag("--csv", plan.csv, "Print comma-separated values");
  app.add_flag(as_rank_flag)->group("");
  app.footer(
      "Times are those of the slowest rank. all_reduce and broadcast run in place.\n"
      "  unisono bench -n 2 --ops all_reduce,all_gather --sizes 64,4K,25M --csv");
  parse_arguments(app, arguments);

  if (rank_count == 0 || app.count(as_rank_flag) != 0) {
    run_plan(plan);
    return 0;
  }
  JobSpec spec;
  spec.rank_count = rank_count;
  spec.command = {os::to_utf8(os::get_executable_path()), "bench", as_rank_flag};
  spec.command.insert(spec.command.end(), arguments.begin(), arguments.end());
  return run_job(spec);
}

}  // namespace unisono::cli
