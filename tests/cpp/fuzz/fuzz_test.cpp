#include <random>

#include "fuzz/targets.hpp"
#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

// A crash, a sanitizer's report or any exception but an Error fails this.
TEST(Parsers, SurviveTheirCorpusAndItsMutations) {
  std::mt19937 random(5);
  for (const FuzzTarget& target : get_fuzz_targets()) {
    for (const std::string& valid_input : target.corpus) {
      EXPECT_NO_THROW(run_fuzz_target(target, valid_input));
      for (int round = 0; round < 200; ++round) {
        std::string input = valid_input.substr(
            0, round % 4 == 0 ? 1 + random() % valid_input.size() : valid_input.size());
        for (int i = 0; i <= round % 3; ++i) {
          input[random() % input.size()] = round % 2 == 0
                                               ? valid_input[random() % valid_input.size()]
                                               : static_cast<char>(random());
        }
        EXPECT_NO_THROW(run_fuzz_target(target, input)) << target.name << " in round " << round;
      }
    }
  }
}

}  // namespace
}  // namespace unisono::testing
