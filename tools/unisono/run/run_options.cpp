#include "run/run_options.hpp"

#include <climits>

#include "base/text.hpp"
#include "os/process/signals.hpp"
#include "run/node_options.hpp"
#include "run/output_options.hpp"

namespace unisono::cli {
namespace {

/// The options that select the program's interpreter and control its processes.
class ProcessOptions {
 public:
  ProcessOptions(CLI::App& app, TorchrunSyntax& syntax) : syntax_(syntax) {
    syntax.share_option(
        app.add_flag("-m,--module", is_module_, "Run the program as a Python module"));
    syntax.share_option(app.add_flag("--no-python", no_python_,
                                     "Execute the program directly, even if its name ends in .py"));
    syntax.add_flag("--run-path", is_script_, "Run the program as a Python script");
    syntax.add_option("--signals-to-handle", signal_names_,
                      "Signals that stop the job, in addition to SIGINT, SIGTERM, SIGHUP, SIGQUIT");
    syntax
        .add_option("--shutdown-timeout", stop_seconds_,
                    "Seconds between stopping a rank and killing it (default 5)")
        ->check(CLI::Range(0, 1'000'000));
    syntax
        .add_option("--exit-barrier-timeout", barrier_seconds_,
                    "Seconds to wait for other hosts after the local ranks have exited")
        ->check(CLI::Range(0.0, 1e9));
    syntax
        .add_option("--monitor-interval", monitor_seconds_,
                    "No effect, since a rank's exit is detected immediately")
        ->check(CLI::Range(0.0, 1e9));
    syntax
        .add_option("--start-method", start_method_, "No effect, since each rank is a new program")
        ->check(CLI::IsMember({"spawn", "fork", "forkserver"}));
    syntax.add_option("--print-completion", completion_shell_, "Not supported");
  }

  void apply(RunOptions& options) const {
    using enum RunOptions::ProgramKind;
    if (completion_shell_) {
      syntax_.reject_value("--print-completion", *completion_shell_,
                           "but there is no completion script; use `unisono run --help`");
    }
    if (is_module_ && no_python_ && !is_script_)
      throw_error(ErrorKind::invalid_argument, "--module cannot be combined with --no-python");
    options.program_kind = is_script_   ? script
                           : is_module_ ? RunOptions::ProgramKind::module
                           : no_python_ ? executable
                                        : unspecified;
    const auto known_names = os::list_signal_names();
    for (const std::string_view name : split(signal_names_, ",")) {
      if (!std::ranges::contains(known_names, name)) {
        syntax_.reject_value(
            "--signals-to-handle", signal_names_,
            format_text("but {} cannot stop a job; use {:n:s}", name, known_names));
      }
      options.signal_names.emplace_back(name);
    }
    FailurePolicy& policy = options.spec.policy;
    const auto stop_seconds =
        stop_seconds_ ? stop_seconds_
                      : Variables().get_integer("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 0, 1'000'000);
    if (stop_seconds) policy.stop_timeout = std::chrono::seconds(*stop_seconds);
    const auto barrier_seconds =
        barrier_seconds_ ? barrier_seconds_ : read_barrier_seconds_variable();
    if (barrier_seconds)
      policy.exit_barrier_timeout = Millis(static_cast<std::int64_t>(1000 * *barrier_seconds));
  }

 private:
  static std::optional<double> read_barrier_seconds_variable() {
    const auto text = os::get_environment_variable("TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT");
    if (!text) return std::nullopt;
    double seconds = 0;
    if (CLI::detail::lexical_cast(*text, seconds) && seconds >= 0 && seconds <= 1e9) return seconds;
    throw_error(ErrorKind::invalid_argument,
                "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT is '{}', but must be a number of seconds",
                *text);
  }

  const TorchrunSyntax& syntax_;
  bool is_module_ = false;
  bool no_python_ = false;
  bool is_script_ = false;
  std::string signal_names_;
  std::optional<int> stop_seconds_;
  std::optional<double> barrier_seconds_;
  double monitor_seconds_ = 0;
  std::string start_method_;
  std::optional<std::string> completion_shell_;
};

void add_host_options(CLI::App& app, RunOptions& options) {
  app.add_option("--hosts", options.hosts.list,
                 "Start the job on these hosts, through ssh: a,b or, with rank counts, a:4,b:2");
  app.add_option("--hostfile", options.hosts.file,
                 "Like --hosts, from a host file of Open MPI, MPICH or DeepSpeed")
      ->excludes("--hosts");
  app.add_option("--env", options.variable_entries,
                 "NAME=VALUE, or NAME for its value here, to set on all hosts. May be repeated")
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  app.add_option("--ssh", options.hosts.ssh_command, "The ssh command, with any options");
  app.add_option("--remote-unisono", options.hosts.remote_program,
                 "Path of this tool on the other hosts. Default: the same as here, or on PATH");
}

void add_policy_options(CLI::App& app, TorchrunSyntax& syntax, FailurePolicy& policy) {
  syntax
      .share_option(app.add_option("--max-restarts", policy.max_restarts,
                                   "Maximum number of times to restart a failed job"))
      ->check(CLI::Range(0, INT_MAX));
  app.add_option("--min-ranks", policy.min_ranks,
                 "Continue while at least this many ranks have not failed")
      ->check(CLI::Range(1, INT_MAX));
  app.add_option_function<int>(
         "--node-timeout",
         [&](int seconds) { policy.node_timeout = std::chrono::seconds(seconds); },
         "Seconds without a heartbeat after which a host counts as lost (default 30)")
      ->check(CLI::Range(1, 1'000'000));
}

}  // namespace

RunOptions RunOptions::parse(ArgumentList arguments) {
  RunOptions options;
  CLI::App app(
      "Starts ranks of a Python script, a Python module or any program, with torchrun's\n"
      "environment variables. If a rank fails, stops the others and exits with its status.",
      "unisono run");
  TorchrunSyntax syntax(app);
  syntax.share_option(app.add_option(
      "-n,--nproc-per-node", options.rank_count,
      "Number of ranks on each host (default 1), or cpu, gpu or xpu for one per core or device. "
      "auto counts accelerators if there are any, and otherwise cores"));
  ProcessOptions processes(app, syntax);
  app.add_flag("--no-replace", options.no_replace, "Keep the backend that the script requests");
  app.add_flag("--share-gpus", options.shares_gpus,
               "Let ranks outnumber GPUs: in PyTorch, device index i means i modulo their count");
  syntax.add_flag("--virtual-local-rank", options.has_virtual_local_ranks,
                  "Give each rank LOCAL_RANK=0, and make only its own GPU visible");
  syntax
      .share_option(app.add_option(
          "--numa-binding", options.numa_binding,
          "On Linux, bind each rank to the processors of its NUMA node, or to a part of them"))
      ->transform(CLI::IsMember({"node", "socket", "exclusive", "core-complex"}, CLI::ignore_case));
  OutputOptions output(app, syntax);
  bool prints_summary = false;
  app.add_flag("--summary,!--no-summary", prints_summary,
               "End with the transport, the call count and the time spent waiting. Default: on a "
               "terminal");
  add_policy_options(app, syntax, options.spec.policy);
  add_host_options(app, options);
  NodeOptions nodes(app, syntax);
  app.footer(
      "The program and its arguments follow the options:\n"
      "  unisono run -n 2 train.py --epochs 3\n"
      "  unisono run -n 4 -m package.train\n"
      "  unisono run -n 4 ./solver input.dat\n"
      "  unisono run -n 4 --prefix --log-dir logs --max-restarts 3 train.py\n"
      "  unisono run -n 8 --hosts node-a,node-b train.py\n"
      "  unisono run -n 8 --nnodes 2 --master node-a:29500 train.py");

  options.program = std::ranges::to<std::vector>(syntax.parse(arguments));
  processes.apply(options);
  options.rank_count_source = syntax.get_source("--nproc-per-node");
  if (app.count("--summary") != 0) options.prints_summary = prints_summary;
  options.spec.output = output.make_spec();
  const bool has_hosts = options.hosts.is_enabled();
  options.spec.nodes =
      has_hosts ? nodes.make_coordinated_spec() : nodes.make_spec(options.spec.policy);
  if (has_hosts && options.spec.output.raw)
    throw_error(ErrorKind::invalid_argument, "--raw cannot be combined with --hosts or --hostfile");
  for (const char* name : {"--ssh", "--remote-unisono"}) {
    if (!has_hosts && app.count(name) != 0)
      throw_error(ErrorKind::invalid_argument, "{} requires --hosts or --hostfile", name);
  }
  if (options.program.empty())
    throw_error(ErrorKind::invalid_argument, "nothing to run; try `unisono run -n 2 train.py`");
  return options;
}

os::Environment RunOptions::resolve_variables() const {
  os::Environment variables;
  const os::Environment local_variables = os::read_environment();
  for (const std::string& entry : variable_entries) {
    const std::size_t equals = entry.find('=');
    const std::string name = entry.substr(0, equals);
    if (name.empty() || (equals == std::string::npos && !local_variables.contains(name))) {
      throw_error(ErrorKind::invalid_argument,
                  "--env is '{}', but must be NAME=VALUE, or the name of a variable that is set",
                  entry);
    }
    variables[name] =
        equals == std::string::npos ? local_variables.at(name) : entry.substr(equals + 1);
  }
  return variables;
}

}  // namespace unisono::cli
