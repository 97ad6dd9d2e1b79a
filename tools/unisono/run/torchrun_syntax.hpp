// Lets CLI11 accept what torchrun's argparse does: underscores in names, abbreviations, empty
// values, repeated options, and defaults from PET_ variables.
#pragma once

#include <map>

#include "commands.hpp"

namespace unisono::cli {

class TorchrunSyntax {
 public:
  explicit TorchrunSyntax(CLI::App& app);

  /// Marks `option` as one that torchrun has too, and returns it.
  CLI::Option* share_option(CLI::Option* option);
  /// Adds such an option to the help's section for torchrun.
  template <class Value>
  CLI::Option* add_option(const std::string& names, Value& value, const std::string& description) {
    return share_option(app_.add_option(names, value, description)->group(help_group));
  }
  CLI::Option* add_flag(const std::string& names, bool& value, const std::string& description) {
    return share_option(app_.add_flag(names, value, description)->group(help_group));
  }

  /// Parses the options, and returns the program and its arguments, which CLI11 never sees.
  ArgumentList parse(ArgumentList arguments);
  /// The name of the option or variable that has set the option `name`.
  [[nodiscard]] std::string get_source(const std::string& name) const;
  /// Whether `name` is on the command line.
  [[nodiscard]] bool is_given(const std::string& name) const {
    return app_.count(name) != 0 && get_source(name) == name;
  }
  /// Throws "<source> is '<value>', <reason>".
  [[noreturn]] void reject_value(const std::string& name, std::string_view value,
                                 std::string_view reason) const;

 private:
  static constexpr const char* help_group = "Other options of torchrun";

  [[nodiscard]] std::string expand_name(const std::string& name) const;
  void apply_variables();

  CLI::App& app_;
  std::vector<std::string> shared_names_;
  std::map<std::string, std::string> variables_;  // By option name, for those that were applied.
};

}  // namespace unisono::cli
