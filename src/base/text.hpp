// Text parsing and error formatting.
#pragma once

#include <chrono>
#include <cstdint>
#include <format>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "unisono/error.hpp"

namespace unisono {

std::string format_arguments(std::string_view format, std::format_args arguments);

/// Like std::format(), which would compile the whole formatting library into each object file.
template <class... Args>
std::string format_text(std::format_string<Args...> format, Args&&... args) {
  return format_arguments(format.get(), std::make_format_args(args...));
}

template <class... Args>
[[noreturn]] void throw_error(ErrorKind kind, std::format_string<Args...> format, Args&&... args) {
  throw Error(kind, format_text(format, std::forward<Args>(args)...));
}

std::string_view trim(std::string_view text);
/// The parts between any of the `separators`, trimmed, without the empty ones.
std::vector<std::string_view> split(std::string_view text, std::string_view separators);
/// Trimmed and in lower case.
std::string normalize(std::string_view text);
/// Parses a decimal integer, ignoring surrounding whitespace.
std::optional<std::int64_t> parse_integer(std::string_view text);
/// "rank 3" or "ranks 1, 2, 5", shortened if long.
std::string format_ranks(std::span<const int> ranks, std::string_view noun = "rank");

/// Writes "unisono: <text>" to stderr in a single call.
void log_message(std::string_view text);

void check_timeout(std::chrono::milliseconds timeout);
void check_rank_in_world(int rank, int size);

}  // namespace unisono
