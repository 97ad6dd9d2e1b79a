#include "run/numa_binding.hpp"

#include <algorithm>
#include <ranges>

#include "base/text.hpp"
#include "os/cpu_topology.hpp"
#include "os/system.hpp"

namespace unisono::cli {
namespace {

using Processors = std::vector<os::Processor>;
using ProcessorField = int os::Processor::*;

std::vector<int> list_distinct(const Processors& processors, ProcessorField field) {
  auto values = std::ranges::to<std::vector>(std::views::transform(processors, field));
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
  return values;
}

Processors select_processors(Processors processors, ProcessorField field,
                             std::span<const int> values) {
  std::erase_if(processors, [&](const os::Processor& processor) {
    return !std::ranges::contains(values, processor.*field);
  });
  return processors;
}

}  // namespace

std::vector<std::vector<int>> assign_processors(std::string_view mode, int rank_count) {
  const Processors usable = os::read_processors(os::list_usable_cores());
  const std::vector<int> nodes = list_distinct(usable, &os::Processor::node);
  const std::vector<int> gpu_nodes = os::read_gpu_nodes();
  std::vector<int> rank_nodes;
  for (std::size_t rank = 0; std::cmp_less(rank, rank_count); ++rank) {
    const int gpu_node = gpu_nodes.empty() ? -1 : gpu_nodes[rank % gpu_nodes.size()];
    rank_nodes.push_back(std::ranges::contains(nodes, gpu_node)
                             ? gpu_node
                             : nodes[rank * nodes.size() / rank_count]);
  }

  std::vector<std::vector<int>> assignment;
  for (auto node = rank_nodes.begin(); node != rank_nodes.end(); ++node) {
    Processors chosen = select_processors(usable, &os::Processor::node, {&*node, 1});
    const auto index = static_cast<std::size_t>(std::count(rank_nodes.begin(), node, *node));
    const auto count = static_cast<std::size_t>(std::ranges::count(rank_nodes, *node));
    if (mode == "socket") {
      chosen = select_processors(usable, &os::Processor::socket, {&chosen[0].socket, 1});
    } else if (mode == "core-complex") {
      const auto caches = list_distinct(chosen, &os::Processor::cache);
      chosen =
          select_processors(chosen, &os::Processor::cache, {&caches[index % caches.size()], 1});
    } else if (mode == "exclusive") {
      const auto cores = list_distinct(chosen, &os::Processor::core);
      if (cores.size() < count) {
        throw_error(ErrorKind::invalid_argument,
                    "--numa-binding is exclusive, but NUMA node {} has {} ranks and only {} usable "
                    "cores; pass --numa-binding node, or start fewer ranks",
                    *node, count, cores.size());
      }
      const std::size_t first = index * cores.size() / count;
      const std::size_t end = (index + 1) * cores.size() / count;
      chosen = select_processors(chosen, &os::Processor::core, {&cores[first], end - first});
    }
    assignment.push_back(list_distinct(chosen, &os::Processor::index));
  }
  return assignment;
}

}  // namespace unisono::cli
