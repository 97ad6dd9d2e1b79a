// Queries about this process and host.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/wire.hpp"

namespace unisono::os {

/// Throws a system Error, "cannot <action>: <reason>", if libuv's `status` is negative.
void check_status(int status, std::string_view action);
std::string describe_error(int status);
/// errno, or GetLastError, as a libuv status.
int get_last_error();

/// The status code for a protocol violation.
int get_protocol_error();

int get_process_id();
std::string get_host_name();
/// "pid 8731 on node-b"
std::string describe_process();
/// The indices of the cores in this process's affinity mask.
std::vector<int> list_usable_cores();
/// The size of list_usable_cores(), limited by the CPU quota in whole cores. At least 1.
int get_usable_core_count();
/// The size of a core's last-level cache, or 32 MiB if the system does not report it.
std::size_t get_last_level_cache_bytes();
/// In UTF-8. An empty variable counts as unset.
std::optional<std::string> get_environment_variable(const char* name);
/// Reads a file under /proc or /sys. Returns "" if it is missing or unreadable.
std::string read_system_file(const std::filesystem::path& path);

/// Sends `line` on an inherited Unix socket and returns the reply line. Returns "" after a timeout
/// of 5 s, or if `descriptor` is not a Unix socket.
std::string query_inherited_socket(int descriptor, std::string_view line);

/// Uses the system's cryptographic random source.
std::string generate_random_bytes(std::size_t size);
std::string generate_random_hex(std::size_t digits);
inline std::uint64_t generate_random_number() {
  return wire::load<std::uint64_t>(to_bytes(generate_random_bytes(8)).data());
}

inline std::filesystem::path to_path(std::string_view utf8) {
  return std::u8string(utf8.begin(), utf8.end());
}

/// Returns the path that the libuv function `call` writes to a buffer.
std::filesystem::path query_path(int (*call)(char*, std::size_t*), std::string_view action);

inline std::string to_utf8(const std::filesystem::path& path) {
  const auto text = path.u8string();
  return {text.begin(), text.end()};
}

}  // namespace unisono::os
