#include "interpreter.hpp"

#include <nanobind/ndarray.h>

#include <array>
#include <atomic>
#include <cmath>
#include <format>
#include <thread>

namespace unisono::python {
namespace {

std::atomic<decltype(PyThread_get_thread_ident())> main_thread_id{0};

// In the order of ErrorKind.
constexpr std::array error_class_names{"ArgumentError",  "TimedOutError", "PeerLostError",
                                       "MismatchError",  "AbortedError",  "ResourceError",
                                       "NotAMemberError"};

}  // namespace

void attach_to_interpreter() {
  const auto thread = nb::module_::import_("threading").attr("main_thread")();
  main_thread_id = nb::cast<decltype(main_thread_id)::value_type>(thread.attr("ident"));
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      const nb::object exception = convert_to_python(error);
      PyErr_SetObject(exception.type().ptr(), exception.ptr());
    }
  });
}

void register_exit_handlers() {
  const auto module = nb::module_::import_("unisono._core");
  nb::module_::import_("unisono._shutdown")
      .attr("register_exit_handlers")(module.attr("close_all"), module.attr("linger"));
}

nb::object convert_to_python(const Error& error) {
  const auto kind = static_cast<std::size_t>(error.kind());
  const auto type = nb::module_::import_("unisono.errors")
                        .attr(kind < error_class_names.size() ? error_class_names[kind] : "Error");
  // Host names and paths in the message may not be valid UTF-8.
  nb::object exception = type(nb::bytes(error.what()).attr("decode")("utf-8", "replace"));
  if (error.rank() >= 0) exception.attr("rank") = error.rank();
  if (const auto name = error.operation(); !name.empty())
    exception.attr("operation") = nb::str(name.data(), name.size());
  if (error.sequence() != 0) exception.attr("sequence") = error.sequence();
  return exception;
}

void check_signals() {
  if (PyThread_get_thread_ident() != main_thread_id) return;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

nb::object make_memory_view(std::shared_ptr<std::byte> memory, std::size_t size) {
  using Owner = std::shared_ptr<std::byte>;
  std::byte* data = memory.get();
  const nb::capsule owner(new Owner(std::move(memory)),
                          [](void* pointer) noexcept { delete static_cast<Owner*>(pointer); });
  return nb::cast(nb::ndarray<nb::memview, std::uint8_t>(data, {size}, owner));
}

// Python terminates a daemon thread that takes the GIL during finalization, and that forced unwind
// aborts C++ code. Such a thread sleeps until the process exits instead.
GilRelease::~GilRelease() {
  while (Py_IsInitialized() == 0 && PyThread_get_thread_ident() != main_thread_id)
    std::this_thread::sleep_for(std::chrono::hours(1));
  PyEval_RestoreThread(state_);
}

Options make_options(Seconds timeout) {
  Options options{.check_interrupt = check_signals};
  if (timeout) options.timeout = convert_seconds(*timeout);
  return options;
}

std::chrono::milliseconds convert_seconds(double seconds) {
  if (std::isnan(seconds) || seconds < 0) {
    throw Error(ErrorKind::invalid_argument,
                std::format("a timeout must be a positive number of seconds, but is {}", seconds));
  }
  if (seconds > 1e12) return std::chrono::milliseconds::max();
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

}  // namespace unisono::python
