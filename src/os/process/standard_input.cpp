#include "os/process/standard_input.hpp"

#include <array>
#include <climits>
#include <csignal>

#include "base/bytes.hpp"
#include "os/file_calls.hpp"
#include "os/system.hpp"

#ifdef _WIN32
#include <io.h>
#else
#include <fcntl.h>
#include <sys/select.h>
#include <unistd.h>
#endif

namespace unisono::os {
namespace {

#ifdef _WIN32
bool wait_for_input(int /*descriptor*/, Instant /*deadline*/) { return true; }
int duplicate_input() { return _dup(standard_input); }
void replace_input(int descriptor) { _dup2(descriptor, standard_input); }
#else
// On macOS, poll() does not support terminals.
bool wait_for_input(int descriptor, Instant deadline) {
  (void)std::signal(SIGTTIN, SIG_IGN);  // A read then fails with EIO.
  while (true) {
    fd_set descriptors;
    FD_ZERO(&descriptors);
    FD_SET(descriptor, &descriptors);
    const Millis timeout = std::min(time_until(deadline), Millis(INT_MAX));
    timeval limit{static_cast<time_t>(timeout.count() / 1000),
                  static_cast<suseconds_t>(timeout.count() % 1000 * 1000)};
    const int count = select(descriptor + 1, &descriptors, nullptr, nullptr, &limit);
    if (count > 0 || (count < 0 && errno != EINTR)) return true;
    if (count == 0 && Clock::now() >= deadline) return false;
  }
}

int duplicate_input() { return fcntl(standard_input, F_DUPFD_CLOEXEC, 0); }
void replace_input(int descriptor) { dup2(descriptor, standard_input); }
#endif

}  // namespace

std::optional<std::string> read_some(int descriptor, Millis timeout) {
  const Instant deadline = deadline_after(timeout);
  std::string bytes(64 * KiB, '\0');
  while (wait_for_input(descriptor, deadline)) {
    const uv_buf_t buffer = uv_buf_init(bytes.data(), static_cast<unsigned>(bytes.size()));
    const int count = call_blocking(uv_fs_read, descriptor, &buffer, 1U, std::int64_t{-1});
    if (count == UV_EIO && uv_guess_handle(descriptor) == UV_TTY) {
      uv_sleep(200);
    } else if (count != UV_EAGAIN && count != UV_EINTR) {
      return bytes.substr(0, static_cast<std::size_t>(std::max(count, 0)));
    }
  }
  return std::nullopt;
}

InputDiversion divert_standard_input() {
  const int original_input = duplicate_input();
  if (original_input < 0) check_status(get_last_error(), "duplicate stdin");
  std::array<uv_file, 2> descriptors{};
  check_status(uv_pipe(descriptors.data(), 0, 0), "create a pipe");
  replace_input(descriptors[0]);
  close_file(descriptors[0]);
  return {original_input, descriptors[1]};
}

void close_file(int descriptor) { call_blocking(uv_fs_close, descriptor); }

}  // namespace unisono::os
