#include "run/output_options.hpp"

#include "base/text.hpp"

namespace unisono::cli {
namespace {

// Splits at each comma. Two commas are a literal one.
std::vector<std::string> split_filters(std::string_view text) {
  std::vector<std::string> filters(text.empty() ? 0 : 1);
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == ',' && !text.substr(i).starts_with(",,")) {
      filters.emplace_back();
      continue;
    }
    filters.back() += text[i];
    if (text[i] == ',') ++i;
  }
  return filters;
}

}  // namespace

OutputOptions::OutputOptions(CLI::App& app, TorchrunSyntax& syntax) : syntax_(syntax) {
  app.add_flag("--prefix", spec_.prefix, "Start each line of output with its rank");
  syntax.share_option(
      app.add_option("--log-dir", spec_.log_directory,
                     "Also save each rank's output in this directory, as rank-N.log"));
  syntax.add_option("-r,--redirects", redirects_,
                    "Write stdout (1), stderr (2) or both (3) to files instead. 0:1,1:3 gives a "
                    "value for each local rank");
  syntax.add_option("-t,--tee", tee_, "Like --redirects, but also display the output");
  syntax.add_option("--log-line-prefix-template", spec_.tee_prefix_template,
                    "Prefix for --tee, with ${role_name}, ${local_rank}, ${rank} and ${hostname}");
  syntax.add_option("--local-ranks-filter", local_ranks_, "Display only these local ranks: 0,1");
  syntax.add_option("--duplicate-stdout-filters", filters_[0],
                    "With --tee, copy the lines that contain one of these texts to another file");
  syntax.add_option("--duplicate-stderr-filters", filters_[1], "The same, for stderr");
  syntax.add_option("--logs-specs", logs_specs_, "Must be default");
  syntax.add_option("--event-log-handler", event_handler_, "Must be null");
  app.add_flag("--raw", spec_.raw, "Ranks inherit stdout and stderr; their lines may mix")
      ->excludes("--prefix", "--log-dir", "--redirects", "--tee", "--local-ranks-filter");
}

StreamMasks OutputOptions::parse_masks(const std::string& name, const std::string& text) const {
  const auto parse_number = [&](std::string_view digits, int max_value) {
    const auto number = parse_integer(digits).value_or(-1);
    if (number < 0 || number > max_value)
      syntax_.reject_value(name, text, "but must be from 0 to 3, or a list such as 0:1,1:3");
    return static_cast<int>(number);
  };
  if (!text.contains(':')) return {.default_mask = parse_number(text, 3)};
  StreamMasks masks;
  for (const std::string_view entry : split(text, ",")) {
    const std::size_t colon = std::min(entry.find(':'), entry.size() - 1);
    masks.by_local_rank[parse_number(entry.substr(0, colon), max_ranks)] =
        parse_number(entry.substr(colon + 1), 3);
  }
  return masks;
}

OutputSpec OutputOptions::make_spec() const {
  if (logs_specs_ != "default") {
    syntax_.reject_value("--logs-specs", logs_specs_,
                         "but this launcher loads no Python plugins; use --log-dir, --redirects "
                         "and --tee");
  }
  if (event_handler_ != "null") {
    syntax_.reject_value("--event-log-handler", event_handler_,
                         "but this launcher emits no events; use its messages on stderr, or "
                         "`unisono status --json`");
  }
  OutputSpec spec = spec_;
  spec.redirects = parse_masks("--redirects", redirects_);
  spec.tee = parse_masks("--tee", tee_);
  if (spec.tee_prefix_template.empty()) {
    spec.tee_prefix_template =
        os::get_environment_variable("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE").value_or("");
  }
  for (const std::string_view entry : split(local_ranks_, ",")) {
    const auto local_rank = parse_integer(entry).value_or(-1);
    if (local_rank < 0 || local_rank >= max_ranks)
      syntax_.reject_value("--local-ranks-filter", local_ranks_, "but must be a list such as 0,1");
    spec.displayed_local_ranks.insert(static_cast<int>(local_rank));
  }
  spec.filters = {split_filters(filters_[0]), split_filters(filters_[1])};
  // For torchrun, the null device disables all log files.
  if (spec.log_directory == "/dev/null" || spec.log_directory == "nul") {
    spec.log_directory.clear();
    spec.redirects = spec.tee = {};
  }
  return spec;
}

}  // namespace unisono::cli
