// The subcommands. Each takes the arguments after its name, and returns the exit status.
#pragma once

#include <CLI/CLI.hpp>
#include <span>
#include <string>
#include <vector>

namespace unisono::cli {

using ArgumentList = std::span<const std::string>;

int run_launcher(ArgumentList arguments);
int run_agent(ArgumentList arguments);
int run_bench(ArgumentList arguments);
int run_doctor(ArgumentList arguments);
int run_status(ArgumentList arguments);

/// The Python interpreter that this program was installed with, whichever environment is active.
std::string find_python();

inline constexpr int usage_error_status = 2;
inline constexpr int max_ranks = 4096;

/// Thrown to exit without an error message: after help, or on a stop signal.
struct ExitRequest : std::exception {
  explicit ExitRequest(int exit_status) : status(exit_status) {}
  int status;
};

std::string format_help(CLI::App& app);
/// Throws ExitRequest after --help or --version, and Error for an invalid argument.
void parse_arguments(CLI::App& app, ArgumentList arguments);
/// Returns " Did you mean 'x'?", or "" if no choice is similar to `argument`.
std::string suggest_choice(std::string_view argument, ArgumentList choices);

}  // namespace unisono::cli
