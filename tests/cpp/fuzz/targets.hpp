// The parsers of external input. Each may throw an Error, and must not fail in any other way.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace unisono::testing {

struct FuzzTarget {
  std::string name;
  void (*parse)(std::string_view input);
  /// Valid seed inputs, and every input that has exposed a bug.
  std::vector<std::string> corpus;
};

const std::vector<FuzzTarget>& get_fuzz_targets();
void run_fuzz_target(const FuzzTarget& target, std::string_view input);

}  // namespace unisono::testing
