#include "os/process/terminal.hpp"

#include "os/file_calls.hpp"
#include "os/system.hpp"

namespace unisono::os {
namespace {

// Returns false if unsupported. On Windows, this also switches the console to UTF-8.
bool enable_ansi_escapes([[maybe_unused]] int stream) {
#ifdef _WIN32
  SetConsoleOutputCP(CP_UTF8);
  HANDLE console = uv_get_osfhandle(stream);
  DWORD mode = 0;
  return GetConsoleMode(console, &mode) != 0 &&
         SetConsoleMode(console, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING) != 0;
#else
  return get_environment_variable("TERM") != "dumb";
#endif
}

}  // namespace

bool is_terminal(int stream) { return uv_guess_handle(stream) == UV_TTY; }

bool supports_color(int stream) {
  return is_terminal(stream) && enable_ansi_escapes(stream) &&
         !get_environment_variable("NO_COLOR");
}

bool is_same_file(int first_stream, int second_stream) {
  if (is_terminal(first_stream) || is_terminal(second_stream))
    return is_terminal(first_stream) && is_terminal(second_stream);
#ifdef _WIN32
  // Pipes have no file index, so only their handles can be compared. Windows 10 has this function.
  if (uv_guess_handle(first_stream) != UV_FILE || uv_guess_handle(second_stream) != UV_FILE) {
    const auto compare_handles =
        reinterpret_cast<BOOL(WINAPI*)(HANDLE, HANDLE)>(reinterpret_cast<void (*)()>(
            GetProcAddress(GetModuleHandleW(L"kernelbase.dll"), "CompareObjectHandles")));
    return compare_handles != nullptr &&
           compare_handles(uv_get_osfhandle(first_stream), uv_get_osfhandle(second_stream)) != 0;
  }
#endif
  const auto first = get_file_status(first_stream);
  const auto second = get_file_status(second_stream);
  return first && second && first->st_ino != 0 && first->st_ino == second->st_ino &&
         first->st_dev == second->st_dev;
}

void write_all(int stream, std::string_view bytes) {
  while (!bytes.empty()) {
    const uv_buf_t buffer =
        uv_buf_init(const_cast<char*>(bytes.data()), static_cast<unsigned>(bytes.size()));
    const int written = call_blocking(uv_fs_write, stream, &buffer, 1U, std::int64_t{-1});
    if (written >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(written));
    } else if (written == UV_EAGAIN) {
      uv_sleep(1);  // Another process that shares the stream has made it non-blocking.
    } else if (written != UV_EINTR) {
      check_status(written, stream == standard_output ? "write to stdout" : "write to stderr");
    }
  }
}

}  // namespace unisono::os
