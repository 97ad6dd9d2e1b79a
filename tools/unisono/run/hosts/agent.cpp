// `unisono agent`: the launcher of one host, controlled by a coordinator. See agent_protocol.hpp.
#include <atomic>
#include <cstdlib>

#include "base/text.hpp"
#include "diagnostics/job_registry.hpp"
#include "os/private_file.hpp"
#include "os/process/signals.hpp"
#include "os/process/standard_input.hpp"
#include "run/hosts/agent_protocol.hpp"
#include "run/hosts/relayed_discovery.hpp"
#include "run/run_options.hpp"

namespace unisono::cli {
namespace {

/// Any thread may send, and one at a time may receive.
class CoordinatorChannel {
 public:
  void send(const AgentMessage& message) {
    const std::lock_guard lock(mutex_);
    os::write_all(os::standard_output, message.encode());
  }

  /// Skips heartbeats. Returns nullopt if the coordinator has exited or is silent for `timeout`.
  std::optional<AgentMessage> receive() {
    while (true) {
      if (auto message = AgentMessage::take_from(buffer_)) {
        if (message->kind != MessageKind::heartbeat) return message;
        continue;
      }
      const std::string bytes = os::read_some(descriptor, timeout).value_or("");
      if (bytes.empty()) return std::nullopt;
      buffer_ += bytes;
    }
  }

  /// For use before the job starts, when any other message means that it never will.
  std::string receive_payload(MessageKind expected_kind) {
    auto message = receive();
    if (!message || message->kind != expected_kind) throw ExitRequest(1);
    return std::move(message->payload);
  }

  int descriptor = os::standard_input;
  Millis timeout = FailurePolicy().node_timeout;
  std::atomic<bool> is_disconnected = false;

 private:
  std::mutex mutex_;
  std::string buffer_;
};

void enter_working_directory(const std::vector<std::string>& candidates) {
  std::error_code error;
  for (const std::string& candidate : candidates) {
    const std::filesystem::path path = os::to_path(candidate);
    const auto directory = path.is_absolute() ? path : os::get_home_directory() / path;
    std::filesystem::current_path(directory, error);
    if (!error) return os::set_environment_variable("PWD", os::to_utf8(directory));
  }
  throw_error(ErrorKind::system, "cannot enter the working directory {}: {}", candidates.at(0),
              error.message());
}

// Everything that can be missing on this host is detected here, before any host starts a rank.
JobSpec prepare_job(const AgentRequest& request) {
  enter_working_directory(request.directories);
  for (const auto& [name, value] : request.variables) os::set_environment_variable(name, value);
  // ssh activates no virtual environment.
  if (request.is_remote) os::prepend_to_search_path(os::get_executable_path().parent_path());
  RunOptions options = RunOptions::parse(request.arguments);
  if (request.rank_count != 0) options.rank_count = std::to_string(request.rank_count);
  options.spec.console.is_terminal = request.is_terminal;
  JobSpec spec = options.resolve_job();
  if (!os::is_program(spec.command[0])) {
    throw_error(
        ErrorKind::system, "cannot run {}: {} is not installed", options.program[0],
        spec.command == options.program ? "that program" : "Python (" + spec.command[0] + ")");
  }
  spec.nodes.count = request.node_count;
  spec.nodes.rank = request.node_index;
  return spec;
}

// Runs on a detached thread until the process exits.
[[noreturn]] void serve_coordinator(const std::shared_ptr<CoordinatorChannel>& channel,
                                    int input_pipe, Millis exit_timeout) {
  try {
    while (auto message = channel->receive()) {
      if (message->kind == MessageKind::stop) os::signal_this_process(message->payload);
      if (message->kind != MessageKind::input) continue;
      if (message->payload.empty()) {
        os::close_file(input_pipe);
        continue;
      }
      // The write blocks until rank 0 reads. The coordinator sends no more input meanwhile.
      os::start_thread([channel, input_pipe, bytes = std::move(message->payload)] {
        try {
          os::write_all(input_pipe, bytes);
          channel->send({MessageKind::input_ack});
        } catch (const Error&) {
          // The coordinator has exited, which the receiving thread handles.
        }
      }).detach();
    }
  } catch (const std::exception& exception) {
    log_message(exception.what());
  }
  channel->is_disconnected = true;
  os::signal_this_process("SIGTERM");
  // The last output may block forever if the coordinator's host is down.
  std::this_thread::sleep_for(exit_timeout);
  std::_Exit(1);
}

JobResult run_requested_job(const std::shared_ptr<CoordinatorChannel>& channel) {
  const auto request = AgentRequest::decode(channel->receive_payload(MessageKind::request));
  JobSpec spec = prepare_job(request);
  spec.console.write_output = [channel](std::string_view bytes) {
    channel->send({MessageKind::output, std::string(bytes)});
  };
  spec.is_disconnected = [channel] { return channel->is_disconnected.load(); };
  channel->timeout = spec.policy.node_timeout;

  const bool is_host = request.node_index == 0;
  const auto discovery = std::make_shared<RelayedDiscovery>(Settings::from_environment());
  spec.nodes.discovery = discovery;
  channel->send({MessageKind::ready, is_host && request.node_count > 1
                                         ? discovery->listen(spec.nodes.master.port)
                                         : std::string()});
  const std::string location = channel->receive_payload(MessageKind::start);
  if (!is_host) discovery->set_location(location);

  os::ProcessSupervisor supervisor(JobRegistry::remove_stale_entries);
  const auto [original_input, input_pipe] = os::divert_standard_input();
  channel->descriptor = original_input;
  if (!is_host) os::close_file(input_pipe);
  os::start_thread([channel, pipe = input_pipe,
                    exit_timeout = spec.policy.stop_timeout + (3 * stop_grace_period)] {
    serve_coordinator(channel, pipe, exit_timeout);
  }).detach();
  return run_job(spec, supervisor);
}

}  // namespace

int run_agent(ArgumentList /*arguments*/) {
  if (os::is_terminal(os::standard_input))
    throw_error(ErrorKind::invalid_argument, "only `unisono run --hosts` starts an agent");
  // The shell's startup files may have printed an incomplete line.
  os::write_all(os::standard_output, format_text("\n{}{}\n", greeting_prefix, get_agent_version()));
  const auto channel = std::make_shared<CoordinatorChannel>();
  JobResult result;
  MessageKind kind = MessageKind::result;
  try {
    result = run_requested_job(channel);
  } catch (const ExitRequest&) {
    throw;
  } catch (const std::exception& exception) {
    result = {1, exception.what()};
    kind = MessageKind::error;
  }
  // If the connection has failed in only one direction, this must not pass for the job's result.
  if (!channel->is_disconnected) channel->send({kind, encode_job_result(result)});
  return result.status;
}

}  // namespace unisono::cli
