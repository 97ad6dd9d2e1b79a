// Parses a command's arguments, and suggests corrections for mistyped ones.
#include <algorithm>
#include <iostream>
#include <numeric>

#include "base/text.hpp"
#include "commands.hpp"

namespace unisono::cli {
namespace {

std::size_t compute_edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (const char character : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t substitution = diagonal + (character == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({row[i] + 1, row[i - 1] + 1, substitution}));
    }
  }
  return row.back();
}

[[noreturn]] void throw_unknown_option(CLI::App& app, const std::string& argument) {
  std::vector<std::string> names;
  for (const CLI::Option* option : app.get_options()) {
    if (option->get_group().empty()) continue;  // It is hidden.
    for (const auto& name : option->get_lnames()) names.push_back("--" + name);
  }
  const std::string flag = argument.substr(0, argument.find('='));
  throw_error(ErrorKind::invalid_argument, "there is no option '{}'.{} `{} --help` lists them.",
              flag, suggest_choice(flag, names), app.get_name());
}

}  // namespace

std::string suggest_choice(std::string_view argument, ArgumentList choices) {
  const auto get_distance = [&](const std::string& choice) {
    return argument.size() > 3 && choice.starts_with(argument)
               ? 0
               : compute_edit_distance(argument, choice);
  };
  const auto best = std::ranges::min_element(choices, {}, get_distance);
  if (best == choices.end() ||
      get_distance(*best) > std::clamp<std::size_t>(argument.size() / 3, 2, 3))
    return "";
  return format_text(" Did you mean '{}'?", *best);
}

std::string format_help(CLI::App& app) {
#if CLI11_VERSION_MAJOR * 100 + CLI11_VERSION_MINOR >= 206
  app.get_formatter()->enable_footer_formatting(false);  // It would unindent the examples.
#endif
  return app.help();
}

void parse_arguments(CLI::App& app, ArgumentList arguments) {
  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::ExtrasError&) {
    throw_unknown_option(app, app.remaining().at(0));
  } catch (const CLI::CallForVersion& version) {
    throw ExitRequest(app.exit(version));
  } catch (const CLI::ParseError& error) {
    // CLI11 2.1 validates values before it handles --help.
    if (app.count("--help") == 0) throw_error(ErrorKind::invalid_argument, "{}", error.what());
    std::cout << format_help(app);
    throw ExitRequest(0);
  }
}

}  // namespace unisono::cli
