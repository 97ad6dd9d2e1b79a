// Files that several processes access concurrently.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace unisono::os {

/// Returns nullopt if the file cannot be opened. Unlike a stream on Windows, this causes no sharing
/// violation with a process that is linking or removing the file.
std::optional<std::string> read_file(const std::filesystem::path& path);

/// A file that is read and appended to under an exclusive lock.
class SharedFile {
 public:
  /// Creates the file with mode 0600 if it does not exist.
  explicit SharedFile(const std::filesystem::path& path);
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile();

  /// Excludes every other SharedFile, in this process too. The lock is released at process exit.
  bool try_lock();
  void unlock();

  [[nodiscard]] bool is_removed() const;
  void remove();

  [[nodiscard]] std::uint64_t size() const;
  std::string read_from(std::uint64_t offset);
  /// Truncates the file at `offset` and appends `data`.
  void write_from(std::uint64_t offset, std::string_view data);

 private:
  std::string path_;
  int file_;
};

}  // namespace unisono::os
