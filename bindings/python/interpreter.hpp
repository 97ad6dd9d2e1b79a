// Integration with the Python interpreter: the GIL, signal handling and exception translation.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <exception>
#include <memory>
#include <optional>

#include "unisono/error.hpp"
#include "unisono/options.hpp"

namespace unisono::python {

namespace nb = nanobind;

/// Records the main thread's id, and registers the translation of Error to `unisono.errors`.
void attach_to_interpreter();
/// Makes the interpreter close the open groups and stores before it finalizes. Idempotent.
void register_exit_handlers();
nb::object convert_to_python(const Error& error);
/// Runs Python's signal handlers if this is its main thread, and throws what they raise.
void check_signals();

/// Returns a memoryview that shares ownership of the `size` bytes at `memory`.
nb::object make_memory_view(std::shared_ptr<std::byte> memory, std::size_t size);

/// Releases the GIL for its lifetime.
class GilRelease {
 public:
  GilRelease() : state_(PyEval_SaveThread()) {}
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  ~GilRelease();

 private:
  PyThreadState* state_;
};

using NoGil = nb::call_guard<GilRelease>;
using Seconds = std::optional<double>;

/// The options of a group whose waits Ctrl-C interrupts.
Options make_options(Seconds timeout);
/// Rounds up. Infinity is allowed.
std::chrono::milliseconds convert_seconds(double seconds);

}  // namespace unisono::python
