#include "os/cpu_topology.hpp"

#ifdef __linux__
#include <sched.h>
#endif

#include <algorithm>
#include <fstream>
#include <ranges>

#include "base/text.hpp"
#include "os/system.hpp"

namespace unisono::os {
namespace {

// The first number in the file, as in "4-7,12". Absent and unknown (-1) values give 0.
int read_first_number(const std::filesystem::path& path) {
  int number = 0;
  std::ifstream(path) >> number;
  return std::max(number, 0);
}

std::vector<std::string> list_sorted_names(const std::filesystem::path& directory) {
  std::vector<std::string> names;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(directory, ignored))
    names.push_back(to_utf8(entry.path().filename()));
  std::ranges::sort(names);
  return names;
}

}  // namespace

std::vector<Processor> read_processors(std::span<const int> indices,
                                       const std::filesystem::path& root) {
  std::vector<Processor> processors;
  for (const int index : indices) {
    const auto directory = root / format_text("sys/devices/system/cpu/cpu{}", index);
    Processor processor{index, 0, read_first_number(directory / "topology/physical_package_id"),
                        read_first_number(directory / "topology/thread_siblings_list"), 0};
    for (const std::string& name : list_sorted_names(directory)) {
      if (name.starts_with("node"))
        processor.node = static_cast<int>(parse_integer(name.substr(4)).value_or(0));
    }
    for (const std::string& name : list_sorted_names(directory / "cache")) {
      if (name.starts_with("index"))
        processor.cache = read_first_number(directory / "cache" / name / "shared_cpu_list");
    }
    processors.push_back(processor);
  }
  return processors;
}

std::vector<int> read_gpu_nodes(const std::filesystem::path& root) {
  const auto driver = root / "proc/driver/nvidia/gpus";
  std::vector<std::string> addresses = list_sorted_names(driver);
  if (const auto visible = get_environment_variable("CUDA_VISIBLE_DEVICES")) {
    const std::vector<std::string> all_addresses = std::exchange(addresses, {});
    for (const auto& entry : split(*visible, ", ")) {
      const auto index = parse_integer(entry);
      const auto found = std::ranges::find_if(all_addresses, [&](const std::string& address) {
        return index ? &address - all_addresses.data() == *index
                     : read_system_file(driver / address / "information").contains(entry);
      });
      if (found == all_addresses.end()) break;  // CUDA ignores the entries from an invalid one on.
      addresses.push_back(*found);
    }
  }
  const auto read_node = [&](const std::string& address) {
    return read_first_number(root / "sys/bus/pci/devices" / address / "numa_node");
  };
  return std::ranges::to<std::vector>(std::views::transform(addresses, read_node));
}

void set_affinity([[maybe_unused]] std::span<const int> processors) {
#ifdef __linux__
  cpu_set_t mask{};
  for (const int processor : processors) CPU_SET(processor, &mask);
  if (sched_setaffinity(0, sizeof mask, &mask) != 0)
    check_status(get_last_error(), "set the processor affinity");
#endif
}

int get_current_processor() {
#ifdef __linux__
  return sched_getcpu();
#else
  return -1;
#endif
}

void leave_processors([[maybe_unused]] std::span<const int> processors) {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t remaining = allowed;
  for (const int processor : processors) CPU_CLR(processor, &remaining);
  if (sched_setaffinity(0, sizeof remaining, &remaining) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

}  // namespace unisono::os
