// Decides where each rank's stdout and stderr go.
#pragma once

#include <set>

#include "run/nodes.hpp"
#include "run/output_forwarder.hpp"

namespace unisono::cli {

/// The value of --redirects or --tee: for each local rank, bit 1 is stdout and bit 2 is stderr.
struct StreamMasks {
  [[nodiscard]] bool contains(int local_rank, int descriptor) const {
    const auto entry = by_local_rank.find(local_rank);
    return ((entry == by_local_rank.end() ? default_mask : entry->second) & descriptor) != 0;
  }
  [[nodiscard]] bool is_empty() const { return default_mask == 0 && by_local_rank.empty(); }

  int default_mask = 0;
  std::map<int, int> by_local_rank = {};
};

struct OutputSpec {
  /// Start each line with its rank.
  bool prefix = false;
  /// If not empty, each rank's output is also saved in this directory.
  std::string log_directory = {};
  /// The ranks inherit the launcher's streams.
  bool raw = false;

  // torchrun's options.
  StreamMasks redirects = {};
  StreamMasks tee = {};
  std::string tee_prefix_template = {};
  std::set<int> displayed_local_ranks = {};              // Empty means all.
  std::array<std::vector<std::string>, 2> filters = {};  // For stdout and stderr.
};

class OutputRouter {
 public:
  OutputRouter(OutputSpec spec, Console console, const NodeGroup& nodes);

  /// The directory of the files of --redirects and --tee, if this class had to choose it.
  [[nodiscard]] std::optional<std::string> get_temporary_directory() const;
  /// Returns two routes for each local rank.
  [[nodiscard]] std::vector<StreamRoute> make_routes(int attempt) const;

 private:
  [[nodiscard]] StreamRoute make_route(int local_rank, int descriptor, int attempt) const;
  [[nodiscard]] std::string make_tee_prefix(int local_rank) const;

  OutputSpec spec_;
  Console console_;
  const NodeGroup& nodes_;
  std::filesystem::path run_directory_;  // Empty without --redirects and --tee.
};

/// Replaces each occurrence of `placeholder`.
std::string replace_all(std::string text, std::string_view placeholder, std::string_view value);

}  // namespace unisono::cli
