#include "run/hosts/coordinator.hpp"

#include "base/text.hpp"
#include "diagnostics/job_registry.hpp"
#include "os/process/signals.hpp"
#include "os/process/standard_input.hpp"
#include "run/hosts/agent_command.hpp"
#include "run/hosts/agent_protocol.hpp"
#include "run/job_state_store.hpp"

namespace unisono::cli {
namespace {

constexpr Millis coordinator_heartbeat_interval{250};
constexpr Millis slow_start_warning_delay{10'000};
constexpr int ssh_failure_status = 255;

// The variables of --env, and the settings that all launchers must share.
os::Environment select_variables(const RunOptions& options) {
  os::Environment variables = options.resolve_variables();
  for (const auto& [name, value] : os::read_environment()) {
    const bool is_host_specific = name == "UNISONO_ADDRESS" || name == "UNISONO_LAUNCHER";
    if ((name.starts_with("UNISONO_") || name.starts_with("PET_")) && !is_host_specific)
      variables.emplace(name, value);
  }
  Settings settings;
  settings.token = trim(variables["UNISONO_TOKEN"]);
  if (!has_user_token(settings)) variables["UNISONO_TOKEN"] = os::generate_random_hex(64);
  return variables;
}

// Returns 0 if -n determines the count.
int get_rank_count(const Host& host, const RunOptions& options) {
  if (!options.rank_count) return host.slot_count.value_or(0);
  if (const auto count = parse_integer(*options.rank_count);
      count && host.slot_count && *count > *host.slot_count) {
    throw_error(ErrorKind::invalid_argument,
                "{} is {}, but {} has {} slot{}. It is the number of ranks on each host; omit it "
                "to use all slots",
                options.rank_count_source, *count, host.name, *host.slot_count,
                *host.slot_count == 1 ? "" : "s");
  }
  return 0;
}

class Coordinator {
 public:
  Coordinator(const RunOptions& options, ArgumentList arguments, const std::vector<Host>& hosts)
      : options_(options) {
    AgentRequest request{.arguments = std::ranges::to<std::vector>(arguments),
                         .variables = select_variables(options),
                         .directories = list_remote_paths(std::filesystem::current_path()),
                         .is_terminal = options.spec.console.is_terminal,
                         .node_count = static_cast<int>(hosts.size())};
    for (AgentCommand& command : make_agent_commands(hosts, options)) {
      request.is_remote = command.is_remote;
      request.rank_count = get_rank_count(command.host, options);
      agents_.push_back({agents_.size(), std::move(command), request.encode()});
      ++request.node_index;
    }
    for (const std::string& name : options.signal_names) {
      if (const auto signal = os::find_signal(name)) supervisor_.add_stop_signal(*signal);
    }
  }

  int run() {
    output_.set_routes(std::vector<StreamRoute>(2 * agents_.size()));
    for (Agent& agent : agents_) start_agent(agent);
    while (!std::ranges::all_of(agents_, &Agent::has_ended) && Clock::now() < exit_deadline_) {
      supervisor_.wait(
          std::min(time_until(next_heartbeat_at_), time_until(output_.flush_prompt())));
      forward_signals();
      for (Agent& agent : agents_) check_exit(agent);
      check_start();
      forward_input();
      process_timers();
    }
    return finish();
  }

 private:
  struct Agent {
    enum class State : std::uint8_t { connecting, preparing, ready, finished };

    std::size_t index;
    AgentCommand command;
    std::string request;
    State state = State::connecting;
    std::string buffer = {};
    os::Reader output_reader = {};
    bool is_stdout_closed = false;
    bool has_ended = false;
  };
  using State = Agent::State;

  void start_agent(Agent& agent) {
    agent.output_reader = output_.make_reader(agent.index, os::standard_output);
    const os::Reader message_reader{[this, &agent](std::string_view bytes) {
                                      handle_bytes(agent, bytes);
                                      return true;
                                    },
                                    agent.output_reader.is_full};
    supervisor_.spawn(agent.command.arguments, {},
                      {os::InputSource::pipe,
                       {message_reader, output_.make_reader(agent.index, os::standard_error)}});
    if (!agent.command.is_remote) return;
    std::string lines;
    for (const std::string& path : agent.command.program_candidates) lines += path + '\n';
    supervisor_.write_input(agent.index, lines + '\n');
  }

  void send_message(const Agent& agent, const AgentMessage& message) {
    if (agent.state != State::connecting && agent.state != State::finished)
      supervisor_.write_input(agent.index, message.encode());
  }

  void handle_bytes(Agent& agent, std::string_view bytes) {
    if (bytes.empty()) {
      agent.is_stdout_closed = true;
      agent.output_reader.receive({});
    }
    if (agent.state == State::finished) return;
    agent.buffer += bytes;
    try {
      if (agent.state == State::connecting) read_greeting(agent);
      while (agent.state == State::preparing || agent.state == State::ready) {
        const auto message = AgentMessage::take_from(agent.buffer);
        if (!message) break;
        handle_message(agent, *message);
      }
    } catch (const Error& error) {
      agent.state = State::finished;
      supervisor_.kill_child(agent.index);
      fail_job(format_text("{}: {}", agent.command.host.name, error.what()));
    }
  }

  // Discards what the shell's startup files have printed.
  void read_greeting(Agent& agent) {
    for (std::size_t end = 0; (end = agent.buffer.find('\n')) != std::string::npos;) {
      const std::string line = agent.buffer.substr(0, end);
      agent.buffer.erase(0, end + 1);
      if (!line.starts_with(greeting_prefix)) continue;
      if (const auto version = line.substr(greeting_prefix.size());
          version != get_agent_version()) {
        throw_error(
            ErrorKind::mismatch,
            "it has Unisono {}, but this host has {}; install the same release on all hosts",
            version, get_agent_version());
      }
      agent.state = State::preparing;
      return send_message(agent, {MessageKind::request, std::move(agent.request)});
    }
  }

  void handle_message(Agent& agent, const AgentMessage& message) {
    if (message.kind == MessageKind::output) {
      agent.output_reader.receive(message.payload);
    } else if (message.kind == MessageKind::ready) {
      agent.state = State::ready;
      if (agent.index == 0) store_location_ = message.payload;
    } else if (message.kind == MessageKind::input_ack) {
      request_input();
    } else if (message.kind == MessageKind::error) {
      throw Error(ErrorKind::system, decode_job_result(message.payload).message);
    } else if (message.kind == MessageKind::result) {
      agent.state = State::finished;
      handle_result(agent, decode_job_result(message.payload));
    }
  }

  // The launchers stop their ranks themselves, so the others get no stop message.
  void handle_result(const Agent& agent, JobResult result) {
    if (result.status != 0 && result.message.empty()) {
      result.message = format_text("the launcher on {} exited with code {}.",
                                   agent.command.host.name, result.status);
    }
    // With --min-ranks, the job may continue without a launcher that is cut off from node 0.
    if (result.status != 0 && !result.is_agreed && options_.spec.policy.min_ranks != 0) {
      if (is_stopping_) return;
      output_.print_message(
          format_text("{} has left the job: {}", agent.command.host.name, result.message),
          Color::yellow);
      isolated_failure_status_ = result.status;
      return;
    }
    // After node 0 or a failure, a launcher that does not finish is stuck.
    if (result.status != 0 || agent.index == 0) limit_exit_time(get_exit_timeout());
    if (is_stopping_ || (result_ && result_->status != 0)) return;
    if (!result_ || result.status != 0 || agent.index == 0) result_ = std::move(result);
  }

  void check_exit(Agent& agent) {
    const auto exit = supervisor_.get_exit(agent.index);
    if (agent.has_ended || !exit || (!agent.is_stdout_closed && agent.state != State::finished))
      return;
    agent.has_ended = true;
    const State state = std::exchange(agent.state, State::finished);
    if (state == State::finished || is_stopping_) return;
    const std::string& name = agent.command.host.name;
    const std::string cause =
        format_text("{} {}", agent.command.is_remote ? "ssh" : "it", exit->describe());
    if (state == State::connecting && agent.command.is_remote)
      return fail_job(format_text("{}: {}", name, describe_start_failure(agent, *exit, cause)));
    const std::string message = format_text("lost the launcher on {}: {}.", name, cause);
    // With --min-ranks, the remaining launchers decide whether the job continues.
    if (!is_started_ || options_.spec.policy.min_ranks == 0) return fail_job(message);
    output_.print_message(message, Color::yellow);
  }

  static std::string describe_start_failure(const Agent& agent, os::Exit exit,
                                            const std::string& cause) {
    if (exit.code == program_missing_status) {
      return format_text(
          "Unisono is not installed as any of {:n:s}; install it, or pass --remote-unisono PATH",
          agent.command.program_candidates);
    }
    if (exit.code == ssh_failure_status || exit.signal != 0) {
      return format_text("{}; check that `ssh {} true` works without a prompt", cause,
                         agent.command.host.name);
    }
    return format_text(
        "its `unisono` {} instead of starting a launcher, and this host has Unisono {}; install "
        "the same release on all hosts",
        exit.describe(), get_agent_version());
  }

  void check_start() {
    if (is_started_ || is_stopping_) return;
    std::vector<std::string_view> late_hosts;
    for (const Agent& agent : agents_) {
      if (agent.state != State::ready) late_hosts.push_back(agent.command.host.name);
    }
    const auto elapsed = std::chrono::floor<std::chrono::seconds>(Clock::now() - started_at_);
    if (late_hosts.empty()) {
      is_started_ = true;
      for (const Agent& agent : agents_) send_message(agent, {MessageKind::start, store_location_});
      request_input();
    } else if (elapsed >= options_.spec.nodes.timeout) {
      fail_job(format_text("timed out after {} s, waiting for {:n:s} to start a launcher",
                           elapsed.count(), late_hosts));
    } else if (elapsed >= slow_start_warning_delay && !std::exchange(has_warned_, true)) {
      output_.print_message(format_text("waiting for {:n:s} to start a launcher.", late_hosts),
                            Color::yellow);
    }
  }

  void request_input() {
    is_reading_input_ = true;
    input_reader_.post_task([input = input_] {
      *input = os::read_some(os::standard_input, Millis::max()).value_or("");
    });
  }

  void forward_input() {
    if (!is_reading_input_ || input_reader_.get_task_count() != 0) return;
    is_reading_input_ = false;
    send_message(agents_[0], {MessageKind::input, std::move(*input_)});
  }

  void process_timers() {
    if (const auto error = output_.get_error())
      fail_job(format_text("output was lost: {}.", *error));
    // A slow reader of the output delays the agents. It has a timeout only after a stop signal.
    if (exit_deadline_ != Instant::max() && signal_count_ == 0 && !output_.is_drained())
      exit_deadline_ = deadline_after(get_exit_timeout());
    if (Clock::now() < next_heartbeat_at_) return;
    next_heartbeat_at_ = deadline_after(coordinator_heartbeat_interval);
    for (const Agent& agent : agents_) send_message(agent, {MessageKind::heartbeat});
  }

  void forward_signals() {
    const auto& signals = supervisor_.get_stop_signals();
    for (; signal_count_ < signals.size(); ++signal_count_) {
      stop_agents(os::get_signal_name(signals[signal_count_]));
      if (signal_count_ > 0) limit_exit_time(shutdown_timeout);
    }
  }

  void fail_job(std::string message) {
    if (is_stopping_) return;
    if (!result_ || result_->status == 0) result_ = {1, std::move(message)};
    stop_agents("SIGTERM");
  }

  void stop_agents(std::string_view signal_name) {
    is_stopping_ = true;
    limit_exit_time(get_exit_timeout());
    for (Agent& agent : agents_) {
      send_message(agent, {MessageKind::stop, std::string(signal_name)});
      if (is_started_ || agent.state == State::finished) continue;
      agent.state = State::finished;  // It has no rank yet, and exits once its stdin closes.
      supervisor_.kill_child(agent.index);
    }
  }

  [[nodiscard]] Millis get_exit_timeout() const {
    return options_.spec.policy.stop_timeout + (2 * stop_grace_period);
  }
  void limit_exit_time(Millis timeout) {
    exit_deadline_ = std::min(exit_deadline_, deadline_after(timeout));
  }

  void wait_until(Instant deadline, const std::function<bool()>& is_done) {
    while (!is_done() && Clock::now() < deadline) {
      supervisor_.wait(std::min(time_until(deadline), coordinator_heartbeat_interval));
      if (supervisor_.get_stop_status())
        deadline = std::min(deadline, deadline_after(shutdown_timeout));
    }
  }

  int finish() {
    supervisor_.kill();
    supervisor_.allow_output(2 * MiB);
    wait_until(deadline_after(shutdown_timeout), [&] { return !supervisor_.has_open_output(); });
    supervisor_.close_output();
    output_.flush();
    for (const Agent& agent : agents_) {
      if (agent.has_ended) continue;
      output_.print_message(format_text("the launcher on {} did not exit, and was disconnected.",
                                        agent.command.host.name),
                            Color::yellow);
    }
    const auto is_drained = [&] { return output_.is_drained(); };
    wait_until(Instant::max(), is_drained);
    if (isolated_failure_status_ != 0 && !(result_ && result_->is_agreed))
      result_ = {isolated_failure_status_};
    if (const auto error = output_.get_error(); error && result_ && result_->status == 0)
      result_ = {1, format_text("output was lost: {}.", *error)};
    if (result_ && !result_->message.empty()) {
      output_.print_message(result_->message,
                            result_->status == 0 ? std::nullopt : std::optional(Color::red));
      wait_until(Instant::max(), is_drained);
    }
    return supervisor_.get_stop_status().value_or(result_ ? result_->status : 1);
  }

  const RunOptions& options_;
  os::ProcessSupervisor supervisor_{JobRegistry::remove_stale_entries};
  OutputForwarder output_{options_.spec.console, supervisor_};
  TaskQueue input_reader_{supervisor_};
  std::shared_ptr<std::string> input_ = std::make_shared<std::string>();
  std::vector<Agent> agents_;  // By node index, which is also the supervisor's child index.
  std::string store_location_;
  std::optional<JobResult> result_;
  int isolated_failure_status_ = 0;
  const Instant started_at_ = Clock::now();
  Instant next_heartbeat_at_;
  Instant exit_deadline_ = Instant::max();
  std::size_t signal_count_ = 0;
  bool is_started_ = false;
  bool is_stopping_ = false;
  bool is_reading_input_ = false;
  bool has_warned_ = false;
};

}  // namespace

int run_coordinator(const RunOptions& options, ArgumentList arguments) {
  const std::vector<Host> hosts = options.hosts.file
                                      ? read_host_file(*options.hosts.file)
                                      : parse_host_list(options.hosts.list.value_or(""));
  os::raise_descriptor_limit();
  return Coordinator(options, arguments, hosts).run();
}

}  // namespace unisono::cli
