// Runs the tests, or acts as a child process of a test (--scenario, --echo).
#include <cstdlib>
#include <exception>
#include <iostream>

#include "support/ranks.hpp"

namespace {

// With --gtest_brief, nothing else names the test that terminated the process.
void install_terminate_handler() {
  static const std::terminate_handler default_handler = std::get_terminate();
  std::set_terminate([] {
    if (const auto* test = testing::UnitTest::GetInstance()->current_test_info()) {
      std::cerr << "std::terminate() in " << test->test_suite_name() << '.' << test->name() << '\n';
    } else {
      std::cerr << "std::terminate() while no test was running\n";
    }
    if (default_handler != nullptr) default_handler();
    std::abort();
  });
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  const auto arguments = unisono::os::get_arguments(argc, argv);
  unisono::os::raise_descriptor_limit();
  testing::InitGoogleTest(&argc, argv);
  install_terminate_handler();
  if (arguments.size() > 1 && arguments[1] == "--scenario") {
    return unisono::testing::Scenario::main(arguments);
  }
  if (arguments.size() > 1 && arguments[1] == "--echo") {
    for (std::size_t i = 2; i < arguments.size(); ++i) std::cout << '[' << arguments[i] << ']';
    return 0;
  }
  return RUN_ALL_TESTS();
}
