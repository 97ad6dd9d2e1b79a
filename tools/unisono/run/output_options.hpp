// The options that decide where the ranks' output goes.
#pragma once

#include "run/output_routes.hpp"
#include "run/torchrun_syntax.hpp"

namespace unisono::cli {

class OutputOptions {
 public:
  OutputOptions(CLI::App& app, TorchrunSyntax& syntax);

  [[nodiscard]] OutputSpec make_spec() const;

 private:
  [[nodiscard]] StreamMasks parse_masks(const std::string& name, const std::string& text) const;

  const TorchrunSyntax& syntax_;
  OutputSpec spec_;
  std::string redirects_ = "0";
  std::string tee_ = "0";
  std::string local_ranks_;
  std::array<std::string, 2> filters_;
  std::string logs_specs_ = "default";
  std::string event_handler_ = "null";
};

}  // namespace unisono::cli
