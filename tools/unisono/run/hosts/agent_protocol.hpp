// The messages between the coordinator, which is the process that the user starts with --hosts, and
// its agents, which are the launchers of the hosts. They travel on an agent's stdin and stdout, and
// so through ssh. An agent's stderr is plain text.
//
// An agent first writes its greeting line, whose form must be the same in every version. The
// coordinator sends `request`, each agent checks its host and replies `ready`, and once all have,
// the coordinator sends `start`. An agent's last message is `result` or `error`.
#pragma once

#include <array>
#include <optional>

#include "os/process/environment.hpp"
#include "run/job.hpp"

namespace unisono::cli {

inline constexpr std::string_view greeting_prefix = "unisono agent ";
/// The rest of the greeting line: the release and the wire version.
std::string get_agent_version();

enum class MessageKind : std::uint8_t {
  // To an agent.
  request,    // An AgentRequest.
  start,      // Node 0's payload of `ready`.
  heartbeat,  // Empty.
  input,      // Bytes for rank 0, or none at the end. The next may follow `input_ack`.
  stop,       // The name of a signal.
  // To the coordinator.
  ready,      // From node 0, the port and the addresses of its store.
  output,     // Bytes of stdout.
  input_ack,  // Empty.
  result,     // A JobResult that all launchers have agreed on.
  error,      // A JobResult that the other launchers do not know of.
};

struct AgentMessage {
  [[nodiscard]] std::string encode() const;
  /// Removes the first message from `buffer`. Returns nullopt if it is incomplete.
  static std::optional<AgentMessage> take_from(std::string& buffer);

  MessageKind kind;
  std::string payload = {};
};

struct AgentRequest {
  [[nodiscard]] std::string encode() const;
  static AgentRequest decode(std::string_view data);

  std::vector<std::string> arguments;  // Those of `unisono run`.
  os::Environment variables;
  /// Candidates for the working directory. Relative ones start at the home directory.
  std::vector<std::string> directories;
  std::array<bool, 3> is_terminal = {};
  bool is_remote = false;
  int node_index = 0;
  int node_count = 1;
  int rank_count = 0;  // 0 if the arguments determine it.
};

std::string encode_job_result(const JobResult& result);
JobResult decode_job_result(std::string_view data);

}  // namespace unisono::cli
