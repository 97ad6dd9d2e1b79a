#include "collectives/topology.hpp"

#include <algorithm>
#include <ranges>
#include <unordered_map>

namespace unisono {

Team::Team(std::vector<int> members, int local_rank, bool is_single_host)
    : ranks(std::move(members)),
      index(static_cast<int>(std::ranges::find(ranks, local_rank) - ranks.begin())),
      is_intra_node(is_single_host) {
  for (int offset = 1; offset < size(); ++offset) other_ranks.push_back(get_rank_at(offset));
}

Topology::Topology(int local_rank, std::span<const int> host_labels) : rank(local_rank) {
  std::unordered_map<int, int> host_index_by_label;
  for (int member = 0; member < std::ssize(host_labels); ++member) {
    const auto [entry, is_new] =
        host_index_by_label.emplace(host_labels[member], static_cast<int>(hosts.size()));
    if (is_new) hosts.emplace_back();
    hosts[entry->second].push_back(member);
    host_indices.push_back(entry->second);
  }
  const auto group_ranks = std::views::iota(0, static_cast<int>(host_labels.size()));
  all_ranks = Team(std::ranges::to<std::vector>(group_ranks), rank, hosts.size() == 1);
  intra_node = Team(hosts[host_indices[rank]], rank, true);

  min_host_size =
      static_cast<int>(std::ranges::min(std::views::transform(hosts, std::ranges::size)));
  if (intra_node.index < min_host_size) {
    const auto get_counterpart = [&](const auto& members) { return members[intra_node.index]; };
    auto ranks = std::ranges::to<std::vector>(hosts | std::views::transform(get_counterpart));
    inter_node = Team(std::move(ranks), rank, hosts.size() == 1);
  }
}

void build_tree(Tree& tree, const Topology& topology, int root, int fan_out) {
  const auto host_count = static_cast<int>(topology.hosts.size());
  const int root_host = topology.host_indices[root];
  // Hosts are numbered as in a heap, starting at the root's. The root is the leader of its host.
  const auto get_leader = [&](int position) {
    return position == 0 ? root : topology.hosts[(root_host + position) % host_count][0];
  };
  const int position = (topology.host_indices[topology.rank] - root_host + host_count) % host_count;

  tree.children.clear();
  if (topology.rank != get_leader(position)) {
    tree.parent = get_leader(position);
    return;
  }
  tree.parent = position == 0 ? -1 : get_leader((position - 1) / fan_out);
  const int end = std::min((position + 1) * fan_out + 1, host_count);
  for (int i = position * fan_out + 1; i < end; ++i) tree.children.push_back(get_leader(i));
  tree.children.append_range(topology.intra_node.other_ranks);
}

}  // namespace unisono
