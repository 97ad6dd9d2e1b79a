#include "run/output_routes.hpp"

#include "base/text.hpp"
#include "os/private_file.hpp"

namespace unisono::cli {
namespace {

constexpr std::array rank_colors{Color::cyan, Color::green, Color::magenta, Color::blue};

}  // namespace

std::string replace_all(std::string text, std::string_view placeholder, std::string_view value) {
  for (auto offset = text.find(placeholder); offset != std::string::npos;
       offset = text.find(placeholder, offset + value.size()))
    text.replace(offset, placeholder.size(), value);
  return text;
}

OutputRouter::OutputRouter(OutputSpec spec, Console console, const NodeGroup& nodes)
    : spec_(std::move(spec)), console_(std::move(console)), nodes_(nodes) {
  if (spec_.redirects.is_empty() && spec_.tee.is_empty()) return;
  std::filesystem::path root = os::to_path(spec_.log_directory);
  if (root.empty()) {
    root = os::get_temporary_path("logs-" + os::generate_random_hex(16));
    os::create_private_directory(root);
  }
  run_directory_ = root / os::to_path(nodes.get_run_id() + "_" + os::generate_random_hex(8));
}

std::optional<std::string> OutputRouter::get_temporary_directory() const {
  if (run_directory_.empty() || !spec_.log_directory.empty()) return std::nullopt;
  return os::to_utf8(run_directory_);
}

std::vector<StreamRoute> OutputRouter::make_routes(int attempt) const {
  std::vector<StreamRoute> routes;
  for (int local_rank = 0; local_rank < nodes_.get_local_rank_count(); ++local_rank) {
    for (const int descriptor : {os::standard_output, os::standard_error})
      routes.push_back(make_route(local_rank, descriptor, attempt));
  }
  return routes;
}

StreamRoute OutputRouter::make_route(int local_rank, int descriptor, int attempt) const {
  const int rank = nodes_.get_first_rank() + local_rank;
  const bool is_teed = spec_.tee.contains(local_rank, descriptor);
  const bool is_redirected = spec_.redirects.contains(local_rank, descriptor);
  StreamRoute route;
  route.is_displayed =
      (is_teed || !is_redirected) &&
      (spec_.displayed_local_ranks.empty() || spec_.displayed_local_ranks.contains(local_rank));
  if (spec_.prefix) {
    const Color color = rank_colors[static_cast<std::size_t>(rank) % rank_colors.size()];
    route.prefix = apply_color(format_text("[{}] ", rank), color, descriptor);
  } else if (is_teed) {
    route.prefix = make_tee_prefix(local_rank);
  }
  if (is_teed || is_redirected) {
    const auto directory = run_directory_ / format_text("attempt_{}", attempt);
    const std::string name = descriptor == os::standard_output ? "stdout.log" : "stderr.log";
    route.log_path = directory / std::to_string(local_rank) / name;
    route.filtered_log_path = directory / ("filtered_" + name);
    if (is_teed && route.is_displayed) route.filters = spec_.filters[descriptor - 1];
  } else if (run_directory_.empty() && !spec_.log_directory.empty()) {
    route.log_path = os::to_path(spec_.log_directory) / format_text("rank-{}.log", rank);
  }
  // If possible, local rank 0 inherits the terminal, for progress bars, colors and debuggers.
  const bool is_unmodified = route.is_displayed && route.prefix.empty() && route.log_path.empty();
  const bool may_inherit = spec_.raw || nodes_.get_local_rank_count() == 1 ||
                           (local_rank == 0 && console_.is_terminal[descriptor]);
  route.is_inherited = is_unmodified && may_inherit && !console_.write_output;
  return route;
}

std::string OutputRouter::make_tee_prefix(int local_rank) const {
  std::string prefix = spec_.tee_prefix_template.empty() ? "[${role_name}${local_rank}]:"
                                                         : spec_.tee_prefix_template;
  const os::Environment macros{{"role_name", nodes_.get_role()},
                               {"local_rank", std::to_string(local_rank)},
                               {"rank", std::to_string(nodes_.get_first_rank() + local_rank)},
                               {"hostname", os::get_host_name()}};
  for (const auto& [name, value] : macros) {
    prefix = replace_all(prefix, format_text("${{{}}}", name), value);
    prefix = replace_all(prefix, format_text("${}", name), value);
  }
  return prefix;
}

}  // namespace unisono::cli
