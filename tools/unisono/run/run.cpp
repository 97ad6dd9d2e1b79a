// `unisono run`: completes the JobSpec for this host and runs it, or coordinates several hosts.
#include <fstream>

#include "base/text.hpp"
#include "os/process/signals.hpp"
#include "os/system.hpp"
#include "run/hosts/coordinator.hpp"
#include "run/numa_binding.hpp"
#include "run/run_options.hpp"

namespace unisono::cli {
namespace {

// torchrun gives Python any path, such as a directory or a script without an extension.
bool is_python_script(const std::string& name) {
  if (normalize(name).ends_with(".py")) return true;
  std::error_code error;
  const std::filesystem::path path = os::to_path(name);
  if (!std::filesystem::exists(path, error) || os::is_program(name)) return false;
  std::string first_line;
  std::getline(std::ifstream(path), first_line);
  if (first_line.starts_with("#!")) return first_line.contains("python");
  return !os::is_program(os::to_utf8(std::filesystem::absolute(path, error)));
}

std::vector<std::string> make_command(const std::vector<std::string>& program,
                                      RunOptions::ProgramKind kind) {
  using enum RunOptions::ProgramKind;
  if (kind == unspecified) kind = is_python_script(program[0]) ? script : executable;
  if (kind == executable) return program;
  if (kind == script && !std::filesystem::exists(os::to_path(program[0])))
    throw_error(ErrorKind::invalid_argument, "cannot run {}: there is no such file", program[0]);
  std::vector<std::string> command{
      os::get_environment_variable("PYTHON_EXEC").value_or(find_python())};
  if (kind == RunOptions::ProgramKind::module) command.emplace_back("-m");
  command.insert(command.end(), program.begin(), program.end());
  return command;
}

// As in torchrun, HIP_VISIBLE_DEVICES takes precedence.
std::vector<os::Environment> assign_devices(int rank_count) {
  const bool is_hip = os::get_environment_variable("HIP_VISIBLE_DEVICES").has_value();
  const char* name = is_hip ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES";
  const os::Environment variables = os::read_environment();
  const auto entry = variables.find(name);
  const auto devices = split(entry == variables.end() ? "" : std::string_view(entry->second), ",");
  if (entry != variables.end() && std::ssize(devices) < rank_count) {
    throw_error(ErrorKind::invalid_argument,
                "--virtual-local-rank needs a GPU for each of {} ranks, but {} is '{}'", rank_count,
                name, entry->second);
  }
  std::vector<os::Environment> result;
  for (int rank = 0; rank < rank_count; ++rank) {
    const std::string device = devices.empty() ? std::to_string(rank) : std::string(devices[rank]);
    result.push_back({{"LOCAL_RANK", "0"}, {"CUDA_VISIBLE_DEVICES", device}, {name, device}});
  }
  return result;
}

}  // namespace

std::string find_python() {
  const auto candidates = os::list_python_candidates(os::get_executable_path().parent_path());
  for (const auto& path : candidates) {
    if (path.is_absolute() && std::filesystem::exists(path)) return os::to_utf8(path);
  }
  return os::to_utf8(candidates.back());
}

JobSpec RunOptions::resolve_job() const {
  JobSpec job = spec;
  if (no_replace || !os::get_environment_variable("UNISONO_REPLACE"))
    job.variables["UNISONO_REPLACE"] = no_replace ? "0" : "1";
  if (shares_gpus) job.variables["UNISONO_SHARE_GPUS"] = "1";
  job.command = make_command(program, program_kind);
  job.rank_count = resolve_rank_count(rank_count.value_or("1"), rank_count_source);
  if (!numa_binding.empty()) job.processors = assign_processors(numa_binding, job.rank_count);
  if (has_virtual_local_ranks) job.device_variables = assign_devices(job.rank_count);
  job.prints_summary = prints_summary.value_or(job.console.is_terminal[os::standard_error]);
  for (const std::string& name : signal_names) {
    if (const auto signal = os::find_signal(name)) job.extra_stop_signals.push_back(*signal);
  }
  return job;
}

int run_launcher(ArgumentList arguments) {
  const RunOptions options = RunOptions::parse(arguments);
  if (options.hosts.is_enabled()) return run_coordinator(options, arguments);
  for (const auto& [name, value] : options.resolve_variables())
    os::set_environment_variable(name, value);
  return run_job(options.resolve_job());
}

}  // namespace unisono::cli
