#include "os/standard_streams.hpp"

#include <fcntl.h>

#ifdef _WIN32
#include <io.h>
#else
#include <unistd.h>
#endif

#include <cstdio>
#include <cstdlib>

namespace unisono::os {
namespace {

#ifdef _WIN32
constexpr int stdout_buffer_mode = _IONBF;  // The C runtime treats _IOLBF as full buffering.
int open_null_device() { return _open("NUL", _O_RDWR | _O_NOINHERIT); }
void close_descriptor(int descriptor) { _close(descriptor); }
#else
constexpr int stdout_buffer_mode = _IOLBF;
int open_null_device() { return open("/dev/null", O_RDWR | O_CLOEXEC); }
void close_descriptor(int descriptor) { close(descriptor); }
#endif

// Under the launcher stdout is usually a pipe, which stdio would buffer fully, and terminating the
// rank would discard the buffer. This runs before main(), so the program can choose another mode.
// It avoids libuv, which must not be initialized under the Windows loader lock.
[[maybe_unused]] const bool streams_initialized = [] {
  reserve_standard_descriptors();
  if (std::getenv("UNISONO_LAUNCHER") != nullptr)
    (void)std::setvbuf(stdout, nullptr, stdout_buffer_mode, BUFSIZ);
  return true;
}();

}  // namespace

// open() returns the lowest free descriptor, so this cannot replace one that another thread opens.
void reserve_standard_descriptors() noexcept {
  int descriptor = 0;
  while (descriptor >= 0 && descriptor <= 2) descriptor = open_null_device();
  if (descriptor > 2) close_descriptor(descriptor);
}

}  // namespace unisono::os
