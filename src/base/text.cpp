#include "base/text.hpp"

#include <algorithm>
#include <charconv>
#include <cstdio>

namespace unisono {

std::string format_arguments(std::string_view format, std::format_args arguments) {
  return std::vformat(format, arguments);
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view whitespace = " \t\r\n";
  const auto first = text.find_first_not_of(whitespace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(whitespace) - first + 1);
}

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> parts;
  for (std::size_t offset = 0; offset < text.size();) {
    const std::size_t end = std::min(text.find_first_of(separators, offset), text.size());
    if (const auto part = trim(text.substr(offset, end - offset)); !part.empty())
      parts.push_back(part);
    offset = end + 1;
  }
  return parts;
}

std::string normalize(std::string_view text) {
  std::string result(trim(text));
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

std::optional<std::int64_t> parse_integer(std::string_view text) {
  text = trim(text);
  std::int64_t value = 0;
  const char* end = text.data() + text.size();
  const auto [parsed_end, error] = std::from_chars(std::to_address(text.begin()), end, value);
  if (error != std::errc() || parsed_end != end) return std::nullopt;
  return value;
}

std::string format_ranks(std::span<const int> ranks, std::string_view noun) {
  constexpr std::size_t max_listed_count = 16;
  if (ranks.size() == 1) return format_text("{} {}", noun, ranks[0]);
  if (ranks.size() <= max_listed_count) return format_text("{}s {:n}", noun, ranks);
  return format_text("{}s {:n} and {} more", noun, ranks.first(max_listed_count),
                     ranks.size() - max_listed_count);
}

void log_message(std::string_view text) {
  (void)std::fputs(format_text("unisono: {}\n", text).c_str(), stderr);
  (void)std::fflush(stderr);  // Windows may buffer it, where it is not a console.
}

void check_timeout(std::chrono::milliseconds timeout) {
  if (timeout.count() <= 0) {
    throw_error(ErrorKind::invalid_argument, "a timeout must be positive, but is {} ms",
                timeout.count());
  }
}

void check_rank_in_world(int rank, int size) {
  if (rank < 0 || rank >= size)
    throw_error(ErrorKind::invalid_argument, "there is no rank {} in a group of {}", rank, size);
}

}  // namespace unisono
