// Overrides the process's exit status, for errors that no caller can catch.
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "base/text.hpp"
#include "unisono/error.hpp"

// In a static link, this initializes the object below before the program's own.
#ifdef __GNUC__
#define UNISONO_INITIALIZE_FIRST __attribute__((init_priority(101)))
#else
#define UNISONO_INITIALIZE_FIRST
#endif

namespace unisono {
namespace {

struct ExitStatusOverride {
  ~ExitStatusOverride() {
    if (!has_failed) return;
    (void)std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  }

  std::atomic<bool> has_failed{false};
};

// It is constructed when the library loads, so the program's statics are destroyed before it.
ExitStatusOverride exit_status_override UNISONO_INITIALIZE_FIRST;

}  // namespace

void fail_at_exit(const Error& error) {
  exit_status_override.has_failed = true;
  log_message(error.what());
}

bool will_fail_at_exit() { return exit_status_override.has_failed; }

}  // namespace unisono
