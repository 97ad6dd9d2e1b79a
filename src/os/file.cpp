#include "os/file.hpp"

#include <uv.h>

#ifndef _WIN32
#include <sys/file.h>
#endif

#include <array>
#include <memory>

#include "os/file_calls.hpp"
#include "os/standard_streams.hpp"
#include "os/system.hpp"

namespace unisono::os {
namespace {

int open_file(const std::string& path, int flags) {
  reserve_standard_descriptors();
  return call_blocking(uv_fs_open, path.c_str(), flags, 0600);
}

std::string read_to_end(int file, std::uint64_t offset, const std::string& name) {
  std::string data;
  std::array<char, 16384> block{};
  const uv_buf_t buffer = uv_buf_init(block.data(), static_cast<unsigned>(block.size()));
  while (const int count = call_blocking(uv_fs_read, file, &buffer, 1U,
                                         static_cast<std::int64_t>(offset + data.size()))) {
    check_status(count, "read " + name);
    data.append(block.data(), static_cast<std::size_t>(count));
  }
  return data;
}

}  // namespace

SharedFile::SharedFile(const std::filesystem::path& path)
    : path_(to_utf8(path)), file_(open_file(path_, UV_FS_O_RDWR | UV_FS_O_CREAT)) {
  check_status(file_, "open " + path_);
}

SharedFile::~SharedFile() { call_blocking(uv_fs_close, file_); }

#ifdef _WIN32
bool SharedFile::try_lock() {
  OVERLAPPED start{};
  if (LockFileEx(uv_get_osfhandle(file_), LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY, 0,
                 MAXDWORD, MAXDWORD, &start) != 0) {
    return true;
  }
  if (GetLastError() != ERROR_LOCK_VIOLATION) check_status(get_last_error(), "lock a file");
  return false;
}

void SharedFile::unlock() {
  OVERLAPPED start{};
  UnlockFileEx(uv_get_osfhandle(file_), 0, MAXDWORD, MAXDWORD, &start);
}
#else
bool SharedFile::try_lock() {
  if (flock(file_, LOCK_EX | LOCK_NB) == 0) return true;
  const int status = get_last_error();
  if (status != UV_EAGAIN && status != UV_EINTR) check_status(status, "lock " + path_);
  return false;
}

void SharedFile::unlock() { flock(file_, LOCK_UN); }
#endif

std::optional<std::string> read_file(const std::filesystem::path& path) {
  const std::string name = to_utf8(path);
  const int file = open_file(name, UV_FS_O_RDONLY);
  if (file < 0) return std::nullopt;
  const auto close = [](const int* descriptor) { call_blocking(uv_fs_close, *descriptor); };
  const std::unique_ptr<const int, decltype(close)> closer(&file, close);
  return read_to_end(file, 0, name);
}

bool SharedFile::is_removed() const {
  const auto status = get_file_status(file_);
  return status && status->st_nlink == 0;
}

std::uint64_t SharedFile::size() const {
  return get_file_status(file_).value_or(uv_stat_t{}).st_size;
}

void SharedFile::remove() { call_blocking(uv_fs_unlink, path_.c_str()); }

std::string SharedFile::read_from(std::uint64_t offset) {
  return read_to_end(file_, offset, path_);
}

void SharedFile::write_from(std::uint64_t offset, std::string_view data) {
  check_status(call_blocking(uv_fs_ftruncate, file_, static_cast<std::int64_t>(offset)),
               "write " + path_);
  while (!data.empty()) {
    const uv_buf_t buffer =
        uv_buf_init(const_cast<char*>(data.data()), static_cast<unsigned>(data.size()));
    const int count =
        call_blocking(uv_fs_write, file_, &buffer, 1U, static_cast<std::int64_t>(offset));
    check_status(count, "write " + path_);
    data.remove_prefix(static_cast<std::size_t>(count));
    offset += static_cast<std::uint64_t>(count);
  }
}

}  // namespace unisono::os
