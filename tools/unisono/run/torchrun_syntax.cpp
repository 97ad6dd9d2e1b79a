#include "run/torchrun_syntax.hpp"

#include "base/text.hpp"
#include "os/system.hpp"

namespace unisono::cli {

TorchrunSyntax::TorchrunSyntax(CLI::App& app) : app_(app) {
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
}

CLI::Option* TorchrunSyntax::share_option(CLI::Option* option) {
  shared_names_.push_back("--" + option->get_lnames().front());
  return option;
}

// Returns `name` unchanged if it matches no option, or several.
std::string TorchrunSyntax::expand_name(const std::string& name) const {
  if (!name.starts_with("--")) return name;
  std::string normalized = name;
  std::ranges::replace(normalized, '_', '-');
  if (app_.get_option_no_throw(normalized) != nullptr) return normalized;
  const auto is_match = [&](const std::string& shared) { return shared.starts_with(normalized); };
  return std::ranges::count_if(shared_names_, is_match) == 1
             ? *std::ranges::find_if(shared_names_, is_match)
             : name;
}

ArgumentList TorchrunSyntax::parse(ArgumentList arguments) {
  std::vector<std::string> options;
  while (!arguments.empty() && arguments[0].starts_with('-')) {
    const std::string& argument = arguments[0];
    arguments = arguments.subspan(1);
    if (argument == "--") break;
    const std::size_t equals = argument.find('=');
    const std::string name = expand_name(argument.substr(0, equals));
    const CLI::Option* option = app_.get_option_no_throw(name);
    if (option == nullptr || option->get_items_expected_min() == 0) {
      options.push_back(equals == std::string::npos ? name : name + argument.substr(equals));
      continue;
    }
    // CLI11 would take the next argument as the value of "--name=".
    options.push_back(name);
    if (equals != std::string::npos) {
      options.push_back(argument.substr(equals + 1));
    } else if (!arguments.empty()) {
      options.push_back(arguments[0]);
      arguments = arguments.subspan(1);
    }
  }
  parse_arguments(app_, options);
  apply_variables();
  return arguments;
}

// CLI11's envname() ignores an invalid value in some versions, and omits the variable's name in
// others.
void TorchrunSyntax::apply_variables() {
  for (const std::string& name : shared_names_) {
    std::string variable = "PET_";
    for (const unsigned char character : name.substr(2))
      variable += character == '-' ? '_' : static_cast<char>(std::toupper(character));
    CLI::Option* option = app_.get_option(name);
    const auto value = os::get_environment_variable(variable.c_str());
    if (option->count() != 0 || !value) continue;
    variables_[name] = variable;
    try {
      option->add_result(*value)->run_callback();
    } catch (const CLI::Error& error) {
      throw_error(ErrorKind::invalid_argument, "{} is '{}': {}", variable, *value, error.what());
    }
  }
}

std::string TorchrunSyntax::get_source(const std::string& name) const {
  const auto entry = variables_.find(name);
  return entry == variables_.end() ? name : entry->second;
}

void TorchrunSyntax::reject_value(const std::string& name, std::string_view value,
                                  std::string_view reason) const {
  throw_error(ErrorKind::invalid_argument, "{} is '{}', {}", get_source(name), value, reason);
}

}  // namespace unisono::cli
