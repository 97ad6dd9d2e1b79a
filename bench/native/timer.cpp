#include "timer.hpp"

#include <fstream>
#include <iostream>
#include <sstream>

#include "base/text.hpp"

namespace unisono::cli {
namespace {

void parse_spec_field(const std::string& field, BenchSpec& spec) {
  if (const auto type = parse_data_type(field)) {
    spec.type = *type;
  } else if (const auto operation = parse_bench_operation(field)) {
    spec.operation = *operation;
  } else if (field == "average") {
    spec.average = true;
  } else if (field == "shared") {
    spec.memory = MemoryKind::shared;
  } else if (field == "cold") {
    spec.cold = true;
  } else {
    throw std::runtime_error("'" + field + "' is not an operation, type or option");
  }
}

std::string handle_request(BenchBackend& backend, const std::string& spec_text, std::size_t bytes,
                           double seconds, std::optional<BenchCell>& cell) {
  BenchSpec spec{.bytes = bytes};
  std::istringstream stream(spec_text);
  for (std::string field; std::getline(stream, field, ':');) parse_spec_field(field, spec);
  try {
    if (!cell || cell->get_spec() != spec) cell.emplace(backend, spec).verify_result();
    return std::format("time {}", cell->measure_median_microseconds(seconds, 1));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::invalid_argument) throw;
    cell.reset();
    return std::format("skip {}", error.what());
  }
}

}  // namespace

int serve_requests(BenchBackend& backend, const char* pipe_directory) {
  try {
    if (pipe_directory == nullptr)
      throw std::runtime_error("this program is started by bench/run.py");
    std::ifstream requests(std::format("{}/{}", pipe_directory, backend.rank));
    std::optional<BenchCell> cell;
    std::string spec_text;
    std::size_t bytes = 0;
    for (double seconds = 0; requests >> spec_text >> bytes >> seconds && spec_text != "end";) {
      const std::string line = handle_request(backend, spec_text, bytes, seconds, cell);
      if (backend.rank == 0) std::cout << line << '\n' << std::flush;
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

}  // namespace unisono::cli
