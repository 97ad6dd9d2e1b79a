#include "base/text.hpp"
#include "commands.hpp"
#include "os/system.hpp"
#include "run/job.hpp"

namespace unisono::cli {
namespace {

// Imports may print too, so the count is on the last line.
constexpr const char* device_count_script = R"(
import importlib.util, sys
count = 0
if importlib.util.find_spec("torch"):
    import torch
    devices = getattr(torch, sys.argv[1])
    count = devices.device_count() if devices.is_available() else 0
print("\n", count)
)";

// Returns torch.<module>.device_count(), 0 without Python or PyTorch, or nullopt on an error.
std::optional<std::int64_t> query_device_count(const std::string& module) {
  std::string output;
  const os::Reader reader{[&](std::string_view bytes) {
    output += bytes;
    return true;
  }};
  os::ProcessSupervisor supervisor;
  try {
    supervisor.spawn({find_python(), "-c", device_count_script, module}, {}, {.readers = {reader}});
  } catch (const Error&) {
    return 0;
  }
  while (supervisor.get_exited_indices().empty() || supervisor.has_open_output()) {
    if (const auto status = supervisor.get_stop_status()) throw ExitRequest(*status);
    if (!supervisor.get_exited_indices().empty())
      supervisor.kill();  // Its descendants may hold the pipe.
    supervisor.wait(Millis(1000));
  }
  const auto lines = split(output, "\r\n");
  return supervisor.get_exit(0)->has_failed() || lines.empty() ? std::nullopt
                                                               : parse_integer(lines.back());
}

}  // namespace

int resolve_rank_count(const std::string& value, const std::string& source) {
  const auto throw_invalid_value = [&](std::string_view reason) {
    throw_error(ErrorKind::invalid_argument, "{} is '{}', {}", source, value, reason);
  };
  auto count = parse_integer(value);
  if (value == "auto" || value == "gpu" || value == "xpu") {
    const std::string module = value == "auto" ? "accelerator" : value == "gpu" ? "cuda" : "xpu";
    count = query_device_count(module);
    if (!count) throw_invalid_value(format_text("but torch.{}.device_count() failed", module));
    if (count == 0 && value != "auto")
      throw_invalid_value(format_text("but torch.{} is not available", module));
  }
  if (value == "cpu" || (value == "auto" && count == 0)) count = os::get_usable_core_count();
  if (!count) throw_invalid_value("but must be a number, auto, cpu, gpu or xpu");
  if (*count < 1 || *count > max_ranks)
    throw_invalid_value(format_text("which is not in range 1 to {}", max_ranks));
  return static_cast<int>(*count);
}

}  // namespace unisono::cli
