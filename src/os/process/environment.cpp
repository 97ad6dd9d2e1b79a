#include "os/process/environment.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "os/file_calls.hpp"
#include "os/system.hpp"

namespace unisono::os {
namespace {

#ifdef _WIN32
constexpr const char* path_separator = ";";

bool is_executable_file(const std::filesystem::path& path) {
  std::error_code error;
  const std::string extension = normalize(to_utf8(path.extension()));
  const bool has_extension = extension == ".exe" || extension == ".com";
  return std::filesystem::is_regular_file(has_extension ? path : to_path(to_utf8(path) + ".exe"),
                                          error);
}
#else
constexpr const char* path_separator = ":";

bool is_executable_file(const std::filesystem::path& path) {
  constexpr int execute_permission = 1;  // X_OK
  std::error_code error;
  return std::filesystem::is_regular_file(path, error) &&
         call_blocking(uv_fs_access, path.c_str(), execute_permission) == 0;
}
#endif

}  // namespace

Environment read_environment() {
  uv_env_item_t* items = nullptr;
  int count = 0;
  check_status(uv_os_environ(&items, &count), "read the environment");
  Environment variables;
  for (const auto& item : std::span(items, static_cast<std::size_t>(count)))
    variables.emplace(item.name, item.value);
  uv_os_free_environ(items, count);
  return variables;
}

void set_environment_variable(const std::string& name, const std::string& value) {
  check_status(uv_os_setenv(name.c_str(), value.c_str()), "set the variable " + name);
}

void prepend_to_search_path(const std::filesystem::path& directory) {
  const std::string search_path = get_environment_variable("PATH").value_or("");
  const std::string entry = to_utf8(directory);
  if (std::ranges::contains(split(search_path, path_separator), entry)) return;
  set_environment_variable("PATH",
                           search_path.empty() ? entry : entry + path_separator + search_path);
}

bool is_program(const std::string& program) {
  const std::filesystem::path path = to_path(program);
  if (path.has_parent_path()) return is_executable_file(path);
  const std::string search_path = get_environment_variable("PATH").value_or("");
  return std::ranges::any_of(split(search_path, path_separator), [&](std::string_view directory) {
    return is_executable_file(to_path(directory) / path);
  });
}

}  // namespace unisono::os
