// Chooses the processors of each rank for `--numa-binding`, whose modes are torchrun's.
#pragma once

#include <string_view>
#include <vector>

namespace unisono::cli {

/// The processor indices for each of `rank_count` local ranks. A rank belongs to the NUMA node of
/// its GPU. Without GPUs, the nodes get equal blocks of consecutive ranks.
std::vector<std::vector<int>> assign_processors(std::string_view mode, int rank_count);

}  // namespace unisono::cli
