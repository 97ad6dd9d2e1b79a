// The processors and GPUs of a Linux host, by NUMA node.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

namespace unisono::os {

struct Processor {
  int index;
  int node;
  int socket;
  int core;   // The lowest index among the hardware threads of its core.
  int cache;  // The lowest index among the processors that share its last-level cache.
};

/// Describes the processors in `indices`. `root` is the directory that contains proc/ and sys/.
std::vector<Processor> read_processors(std::span<const int> indices,
                                       const std::filesystem::path& root = "/");
/// The NUMA node of each NVIDIA GPU in CUDA_VISIBLE_DEVICES, or else of all in PCI order.
std::vector<int> read_gpu_nodes(const std::filesystem::path& root = "/");
/// Restricts the calling thread, and the processes that it starts. Has an effect only on Linux.
void set_affinity(std::span<const int> processors);
/// The processor that runs the calling thread, or -1 on a system other than Linux.
int get_current_processor();
/// Migrates the calling thread to a processor that its affinity mask allows and that is not in
/// `processors`, if there is one. The mask is the same afterwards. Has an effect only on Linux.
void leave_processors(std::span<const int> processors);

}  // namespace unisono::os
