#include "os/system.hpp"

#include <uv.h>

#ifdef __linux__
#include <sched.h>
#endif

#ifdef __APPLE__
#include <mach/mach_traps.h>
#include <mach/thread_switch.h>
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <ranges>
#include <sstream>
#include <thread>

#include "base/text.hpp"
#include "os/cpu.hpp"
#include "os/socket_calls.hpp"

namespace unisono::os {

void check_status(int status, std::string_view action) {
  if (status < 0) throw_error(ErrorKind::system, "cannot {}: {}", action, describe_error(status));
}

std::string describe_error(int status) {
  std::array<char, 128> text{};
  return uv_strerror_r(status, text.data(), text.size());
}

int get_last_error() {
#ifdef _WIN32
  return uv_translate_sys_error(static_cast<int>(GetLastError()));
#else
  return uv_translate_sys_error(errno);
#endif
}

int get_protocol_error() { return UV_EPROTO; }

std::filesystem::path query_path(int (*call)(char*, std::size_t*), std::string_view action) {
  std::string path(32768, '\0');
  std::size_t size = path.size();
  check_status(call(path.data(), &size), action);
  return to_path({path.data(), size});
}

std::string query_inherited_socket(int descriptor, std::string_view line) {
  const auto socket = static_cast<uv_os_sock_t>(descriptor);
  // The inherited descriptor may have been closed and reused for another connection.
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size);
  if (address.ss_family != AF_UNIX) return {};
  if (native::send(socket, to_bytes(line), {}) != std::ssize(line)) return {};
  std::string reply;
  for (std::byte byte{}; !reply.ends_with('\n'); reply += static_cast<char>(byte)) {
    if (!native::wait(socket, Interest::read, 5000) || native::receive(socket, {&byte, 1}) != 1)
      return {};
  }
  return reply;
}

int get_process_id() { return static_cast<int>(uv_os_getpid()); }

std::string get_host_name() {
  std::array<char, UV_MAXHOSTNAMESIZE> name{};
  std::size_t size = name.size();
  return uv_os_gethostname(name.data(), &size) == 0 ? name.data() : "an unnamed host";
}

std::string describe_process() {
  return format_text("pid {} on {}", get_process_id(), get_host_name());
}

std::vector<int> list_usable_cores() {
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    const auto is_allowed = [&](int core) { return CPU_ISSET(core, &allowed) != 0; };
    return std::views::iota(0, CPU_SETSIZE) | std::views::filter(is_allowed) |
           std::ranges::to<std::vector>();
  }
#endif
  const auto core_count = static_cast<int>(uv_available_parallelism());
  return std::views::iota(0, core_count) | std::ranges::to<std::vector>();
}

void yield_thread() {
#ifdef __APPLE__
  // sched_yield() calls swtch_pri(), which lowers the thread to priority 0 until it runs again or
  // a timer expires. On a busy host it then waits behind every runnable thread.
  thread_switch(MACH_PORT_NULL, SWITCH_OPTION_NONE, 0);
#else
  std::this_thread::yield();
#endif
}

std::size_t get_last_level_cache_bytes() {
  std::size_t size = 0;
#if defined(_WIN32)
  DWORD length = 0;
  GetLogicalProcessorInformation(nullptr, &length);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> entries(
      length / sizeof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION));
  if (GetLogicalProcessorInformation(entries.data(), &length) == 0) entries.clear();
  for (const auto& entry : entries) {
    if (entry.Relationship == RelationCache) size = std::max<std::size_t>(size, entry.Cache.Size);
  }
#elif defined(__APPLE__)
  std::size_t length = sizeof size;
  sysctlbyname("hw.l3cachesize", &size, &length, nullptr, 0);
#else
  // glibc's sysconf adds up the caches of all of a socket's chiplets.
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index3/size") >> size;
  size *= KiB;
#endif
  return size != 0 ? size : 32 * MiB;
}

std::optional<std::string> get_environment_variable(const char* name) {
  std::string value(256, '\0');
  std::size_t size = value.size();
  int status = 0;
  while ((status = uv_os_getenv(name, value.data(), &size)) == UV_ENOBUFS) value.resize(size);
  if (status < 0 || size == 0) return std::nullopt;
  return value.substr(0, size);
}

std::string read_system_file(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::string generate_random_bytes(std::size_t size) {
  std::string bytes(size, '\0');
  check_status(uv_random(nullptr, nullptr, bytes.data(), size, 0, nullptr),
               "generate random bytes");
  return bytes;
}

std::string generate_random_hex(std::size_t digits) {
  std::string text = generate_random_bytes(digits);
  for (char& c : text) c = "0123456789abcdef"[c & 15];
  return text;
}

}  // namespace unisono::os
