// The options with which launchers that were started separately find each other.
#pragma once

#include "run/nodes.hpp"
#include "run/torchrun_syntax.hpp"

namespace unisono::cli {

class NodeOptions {
 public:
  NodeOptions(CLI::App& app, TorchrunSyntax& syntax);

  /// --rdzv-conf may change `policy`.
  [[nodiscard]] NodeSpec make_spec(FailurePolicy& policy) const;
  /// For a job that --hosts starts. Throws if an option conflicts with that.
  [[nodiscard]] NodeSpec make_coordinated_spec() const;

 private:
  [[nodiscard]] NodeSpec make_single_node_spec() const;
  void parse_node_count(NodeSpec& spec) const;
  void apply_configuration(NodeSpec& spec, FailurePolicy& policy) const;
  void resolve_master(NodeSpec& spec) const;

  const TorchrunSyntax& syntax_;
  std::optional<std::string> node_count_;
  int node_rank_ = -1;
  std::string master_;
  std::string endpoint_;
  std::string host_;
  std::optional<std::uint16_t> port_;
  std::optional<int> join_timeout_seconds_;
  bool is_standalone_ = false;
  std::string backend_;
  std::string run_id_;
  std::string configuration_;
  std::string role_ = "default";
  std::string local_address_;
};

}  // namespace unisono::cli
