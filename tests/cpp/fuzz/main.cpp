// libFuzzer's entry points. UNISONO_FUZZ_TARGET names the target, whose corpus is written to the
// directory in the first argument.
#include <cstdint>
#include <filesystem>
#include <fstream>

#include "fuzz/targets.hpp"
#include "os/system.hpp"

namespace {

const unisono::testing::FuzzTarget* selected_target = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** arguments) {
  for (const auto& target : unisono::testing::get_fuzz_targets()) {
    if (target.name == unisono::os::get_environment_variable("UNISONO_FUZZ_TARGET"))
      selected_target = &target;
  }
  if (selected_target == nullptr) std::abort();
  const std::filesystem::path corpus_directory = (*arguments)[1];
  for (std::size_t i = 0; i < selected_target->corpus.size() && is_directory(corpus_directory);
       ++i) {
    std::ofstream(corpus_directory / std::to_string(i), std::ios::binary)
        << selected_target->corpus[i];
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  unisono::testing::run_fuzz_target(*selected_target, {reinterpret_cast<const char*>(data), size});
  return 0;
}
