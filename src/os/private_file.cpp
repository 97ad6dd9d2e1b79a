#include "os/private_file.hpp"

#ifndef _WIN32
#include <sys/stat.h>
#include <unistd.h>
#endif

#include "base/poll_until.hpp"
#include "base/text.hpp"
#include "os/file.hpp"
#include "os/file_calls.hpp"
#include "os/system.hpp"

namespace unisono::os {
namespace {

#ifdef _WIN32
// Only the owner and administrators can access the profile directory and its temporary directory.
std::string get_user_prefix() { return ""; }
bool is_private(const std::filesystem::path& /*path*/) { return true; }
#else
std::string get_user_prefix() { return format_text("{}-", geteuid()); }

bool is_private(const std::filesystem::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return true;  // Removed after it was read.
  return status.st_uid == geteuid() && (status.st_mode & 077) == 0;
}
#endif

// Windows cannot replace a file while a reader or a virus scanner has it open.
int rename_with_retry(const std::string& source, const std::string& destination) {
  int status = 0;
  poll_until(deadline_after(Millis(5000)), Millis(1), [&] {
    status = call_blocking(uv_fs_rename, source.c_str(), destination.c_str());
    return status != UV_EPERM && status != UV_EBUSY;
  });
  return status;
}

}  // namespace

std::filesystem::path get_home_directory() {
  return query_path(uv_os_homedir, "find the home directory");
}

std::filesystem::path get_temporary_path(std::string_view name) {
  return query_path(uv_os_tmpdir, "find the temporary directory") /
         format_text("unisono-{}{}", get_user_prefix(), name);
}

void create_private_directory(const std::filesystem::path& path) {
  call_blocking(uv_fs_mkdir, to_utf8(path).c_str(), 0700);
}

void write_private_file(const std::filesystem::path& path, std::string_view data, IfExists mode) {
  create_private_directory(path.parent_path());
  const std::string name = to_utf8(path);
  const std::string temporary_name = name + "." + generate_random_hex(16);
  SharedFile(to_path(temporary_name)).write_from(0, data);
  const int status = mode == IfExists::replace
                         ? rename_with_retry(temporary_name, name)
                         : call_blocking(uv_fs_link, temporary_name.c_str(), name.c_str());
  call_blocking(uv_fs_unlink, temporary_name.c_str());
  if (mode == IfExists::replace || status != UV_EEXIST) check_status(status, "write " + name);
}

std::optional<std::string> read_private_file(const std::filesystem::path& path) {
  auto text = read_file(path);
  if (text && !is_private(path)) {
    throw_error(ErrorKind::system, "{0} is open to other users; remove it, or run: chmod 600 {0}",
                to_utf8(path));
  }
  return text;
}

}  // namespace unisono::os
