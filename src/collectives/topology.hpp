// The mapping of a group's ranks to hosts. Every rank derives the same mapping.
#pragma once

#include <span>
#include <vector>

namespace unisono {

/// The ranks that run an algorithm together.
struct Team {
  Team() = default;
  Team(std::vector<int> members, int local_rank, bool is_single_host);

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }
  /// The index `offset` positions after this rank's in the ring.
  [[nodiscard]] int get_index_at(int offset) const {
    return ((index + offset) % size() + size()) % size();
  }
  [[nodiscard]] int get_rank_at(int offset) const { return ranks[get_index_at(offset)]; }

  std::vector<int> ranks;
  /// In ring order after this rank, so that the ranks do not all contact the same peer first.
  std::vector<int> other_ranks;
  int index = 0;
  bool is_intra_node = true;
};

struct Topology {
  /// Ranks that share memory have the same label.
  Topology(int local_rank, std::span<const int> host_labels);

  [[nodiscard]] int size() const { return all_ranks.size(); }

  int rank;
  std::vector<std::vector<int>> hosts;
  std::vector<int> host_indices;  // For each rank, its index in `hosts`.
  int min_host_size = 0;
  Team all_ranks;
  Team intra_node;
  /// The ranks with this rank's local index on each host. Empty if a host lacks that index.
  Team inter_node;
};

/// One rank's neighbours in a tree. The root's parent is -1.
struct Tree {
  int parent = -1;
  std::vector<int> children;
};

/// A tree that enters each host once. Hosts have `fan_out` children each; within one it is flat.
void build_tree(Tree& tree, const Topology& topology, int root, int fan_out);

}  // namespace unisono
