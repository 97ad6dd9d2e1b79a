// The files that save the ranks' output. Their methods block, and throw if a write fails.
#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <memory>

#include "base/bytes.hpp"
#include "base/text.hpp"
#include "os/system.hpp"

namespace unisono::cli {

class LogFile {
 public:
  explicit LogFile(std::filesystem::path path) : path_(std::move(path)) {}

  /// Also creates the parent directories.
  void open(bool truncates) {
    std::error_code error;
    std::filesystem::create_directories(path_.parent_path(), error);
    stream_.open(path_, std::ios::binary | (truncates ? std::ios::trunc : std::ios::app));
    check_stream(error);
  }

  void write(std::string_view bytes) {
    (stream_ << bytes).flush();
    check_stream({});
  }

 private:
  void check_stream(std::error_code error) const {
    if (stream_) return;
    throw_error(ErrorKind::system, "cannot write {}: {}", os::to_utf8(path_),
                error ? error.message() : std::generic_category().message(errno));
  }

  std::filesystem::path path_;
  std::ofstream stream_;
};

/// Writes the lines of one stream that contain any of `filters`.
class LineFilter {
 public:
  LineFilter(std::shared_ptr<LogFile> log, std::vector<std::string> filters, std::string prefix)
      : log_(std::move(log)), filters_(std::move(filters)), prefix_(std::move(prefix)) {}

  /// Empty `bytes` mark the end of the stream.
  void write(std::string_view bytes) {
    if (bytes.empty() && !line_.empty()) bytes = "\n";
    while (!bytes.empty()) {
      const std::size_t length = std::min(bytes.find('\n'), bytes.size() - 1) + 1;
      line_ += bytes.substr(0, length);
      bytes.remove_prefix(length);
      if (!line_.ends_with('\n') && line_.size() < max_line_bytes) continue;
      if (std::ranges::any_of(filters_, [&](const auto& text) { return line_.contains(text); }))
        log_->write(prefix_ + line_);
      line_.clear();
    }
  }

 private:
  static constexpr std::size_t max_line_bytes = 1 * MiB;

  std::shared_ptr<LogFile> log_;
  std::vector<std::string> filters_;
  std::string prefix_;
  std::string line_;
};

}  // namespace unisono::cli
