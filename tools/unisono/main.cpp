#include <iostream>

#include "base/text.hpp"
#include "color.hpp"
#include "commands.hpp"
#include "os/process/process_supervisor.hpp"

namespace unisono::cli {
namespace {

int run_command(ArgumentList arguments) {
  if (!arguments.empty() && arguments[0] == "help") {
    return run_command(
        std::vector<std::string>{arguments.size() > 1 ? arguments[1] : "--help", "--help"});
  }
  CLI::App app("Unisono: collective communication for PyTorch, NumPy, C++ and C.", "unisono");
  app.set_version_flag("--version", "unisono " UNISONO_VERSION, "Print the version and exit");
  std::optional<int> status;
  std::vector<std::string> names{"--help", "--version"};
  const auto add_command = [&](const char* name, int (*run)(ArgumentList), const char* summary) {
    names.emplace_back(name);
    app.add_subcommand(name, summary)->callback([&, run] { status = run(arguments.subspan(1)); });
  };
  add_command("run", run_launcher, "Start the ranks of a job");
  app.add_subcommand("agent")->group("")->callback([&] { status = run_agent({}); });
  add_command("bench", run_bench, "Verify and time the collectives");
  add_command("doctor", run_doctor, "Diagnose startup and performance problems");
  add_command("status", run_status, "Show the state of each rank of the running jobs");
  app.allow_extras()->footer(
      "Examples:\n  unisono run -n 2 train.py\n  unisono bench -n 2 --sizes 64,4K,25M\n\n"
      "`unisono SUBCOMMAND --help` lists the options of a subcommand.");
  if (arguments.empty()) {
    std::cerr << format_help(app);
    return usage_error_status;
  }
  // Only the first argument: a later one may belong to the user's program, and be named "bench".
  parse_arguments(app, arguments.first(1));
  if (status) return *status;
  throw_error(ErrorKind::invalid_argument,
              "there is no command '{}'.{} `unisono --help` lists them.", arguments[0],
              suggest_choice(arguments[0], names));
}

}  // namespace
}  // namespace unisono::cli

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): only if reporting fails.
  using namespace unisono;         // NOLINT(google-build-using-namespace)
  try {
    const auto arguments = os::get_arguments(argc, argv);
    return cli::run_command(cli::ArgumentList(arguments).subspan(1));
  } catch (const cli::ExitRequest& request) {
    return request.status;
  } catch (const std::exception& exception) {
    log_message(cli::apply_color(exception.what(), cli::Color::red, os::standard_error));
    const auto* error = dynamic_cast<const Error*>(&exception);
    return error && error->kind() == ErrorKind::invalid_argument ? cli::usage_error_status : 1;
  }
}
