#include "run/hosts/agent_command.hpp"

#include "base/text.hpp"
#include "os/private_file.hpp"

namespace unisono::cli {
namespace {

// The user's login shell parses this, so it is constant, and valid in sh, csh and fish. ssh starts
// it in the home directory.
constexpr const char* remote_command =
    R"(exec sh -c 'f=; while IFS= read -r p && [ -n "$p" ]; do [ -n "$f" ] || )"
    R"(f=$(command -v "$p"); done; [ -n "$f" ] || exit 127; exec "$f" agent')";

// A name that resolves more slowly is treated as remote, which also works for this host.
constexpr Millis lookup_timeout{100};

// Splits at spaces outside quotes. A backslash is literal, since Windows paths contain it.
std::vector<std::string> split_command(std::string_view text) {
  std::vector<std::string> words;
  char quote = 0;
  bool is_in_word = false;
  for (const char character : text) {
    if (quote == 0 && (character == ' ' || character == '\t')) {
      is_in_word = false;
      continue;
    }
    if (!std::exchange(is_in_word, true)) words.emplace_back();
    if (quote == 0 && (character == '"' || character == '\'')) {
      quote = character;
    } else if (character == quote) {
      quote = 0;
    } else {
      words.back() += character;
    }
  }
  if (words.empty() || quote != 0)
    throw_error(ErrorKind::invalid_argument, "--ssh is '{}', which is not a command", text);
  return words;
}

// ssh uses the first value of an option, so those of --ssh take precedence.
std::vector<std::string> make_ssh_arguments(const Host& host, const RunOptions& options) {
  std::vector<std::string> arguments = split_command(options.hosts.ssh_command);
  const auto timeout_seconds =
      std::chrono::ceil<std::chrono::seconds>(options.spec.policy.node_timeout).count();
  // ssh has no terminal for prompts. A new control master would be killed with the job.
  for (const std::string& setting :
       {std::string("BatchMode=yes"), std::string("ControlMaster=no"),
        std::string("RemoteCommand=none"), format_text("ConnectTimeout={}", timeout_seconds),
        format_text("ServerAliveInterval={}", (timeout_seconds + 2) / 3)})
    arguments.insert(arguments.end(), {"-o", setting});
  if (!host.user.empty()) arguments.insert(arguments.end(), {"-l", host.user});
  if (host.port != 0) arguments.insert(arguments.end(), {"-p", std::to_string(host.port)});
  arguments.insert(arguments.end(), {"-T", host.name, remote_command});
  return arguments;
}

}  // namespace

std::vector<std::string> list_remote_paths(const std::filesystem::path& path) {
  std::vector<std::string> paths{os::to_utf8(path)};
  std::error_code error;
  const auto relative = std::filesystem::relative(path, os::get_home_directory(), error);
  if (!relative.empty() && *relative.begin() != "..")
    paths.push_back("./" + os::to_utf8(relative.generic_u8string()));
  return paths;
}

std::vector<AgentCommand> make_agent_commands(const std::vector<Host>& hosts,
                                              const RunOptions& options) {
  std::vector<std::string> candidates{options.hosts.remote_program};
  if (candidates[0].empty()) {
    candidates = list_remote_paths(os::get_executable_path());
    candidates.emplace_back("unisono");
  } else if (candidates[0].starts_with("~/")) {
    candidates[0][0] = '.';
  }
  std::vector<HostResolver> resolvers;
  for (const Host& host : hosts) resolvers.emplace_back(host.name).get_addresses(Millis(0));
  const Instant deadline = deadline_after(lookup_timeout);

  std::vector<AgentCommand> commands;
  for (const Host& host : hosts) {
    const auto& addresses = resolvers[commands.size()].get_addresses(time_until(deadline));
    if (host.user.empty() && host.port == 0 && std::ranges::any_of(addresses, is_local_address)) {
      commands.push_back({host, false, {os::to_utf8(os::get_executable_path()), "agent"}});
    } else {
      commands.push_back({host, true, make_ssh_arguments(host, options), candidates});
    }
  }
  return commands;
}

}  // namespace unisono::cli
