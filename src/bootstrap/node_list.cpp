#include "bootstrap/node_list.hpp"

#include "base/text.hpp"

namespace unisono {
namespace {

constexpr std::size_t max_name_length = 255;

[[noreturn]] void reject_list(std::string_view list, std::string_view reason) {
  throw_error(ErrorKind::invalid_argument, "the node list '{}' {}", list.substr(0, 200), reason);
}

// Numbers are zero-padded to the width of the first number of their range.
std::vector<std::string> expand_ranges(std::string_view ranges, std::string_view list) {
  std::vector<std::string> numbers;
  for (const std::string_view range : split(ranges, ",")) {
    const std::size_t dash = range.find('-');
    const std::string_view first = trim(range.substr(0, dash));
    const auto lower = parse_integer(first);
    const auto upper =
        dash == std::string_view::npos ? lower : parse_integer(range.substr(dash + 1));
    if (!lower || !upper || *upper < *lower || first.size() > 18)
      reject_list(list, "has an invalid range");
    const auto extent = static_cast<std::uint64_t>(*upper - *lower);
    if (extent >= max_nodes - numbers.size()) reject_list(list, "is too long");
    for (std::uint64_t i = 0; i <= extent; ++i)
      numbers.push_back(format_text("{:0{}}", *lower + i, first.size()));
  }
  if (numbers.empty()) reject_list(list, "has empty brackets");
  return numbers;
}

}  // namespace

std::vector<std::string> expand_node_list(std::string_view list) {
  std::vector<std::string> nodes;
  std::vector<std::string> prefixes{""};  // The expansion of the current item so far.
  for (std::size_t offset = 0; offset <= list.size(); ++offset) {
    const char character = offset < list.size() ? list[offset] : ',';
    if (character == '[') {
      const std::size_t close_offset = list.find(']', offset);
      if (close_offset == std::string_view::npos) reject_list(list, "lacks a ']'");
      const auto numbers = expand_ranges(list.substr(offset + 1, close_offset - offset - 1), list);
      if (nodes.size() + prefixes.size() * numbers.size() > max_nodes)
        reject_list(list, "is too long");
      std::vector<std::string> expanded;
      for (const auto& prefix : prefixes) {
        for (const auto& number : numbers) expanded.push_back(prefix + number);
      }
      prefixes = std::move(expanded);
      offset = close_offset;
    } else if (character == ']') {
      reject_list(list, "lacks a '['");
    } else if (character != ',' && !trim({&character, 1}).empty()) {
      for (auto& name : prefixes) name += character;
    } else if (!prefixes[0].empty()) {
      nodes.insert(nodes.end(), prefixes.begin(), prefixes.end());
      prefixes = {""};
    }
    if (prefixes[0].size() > max_name_length || nodes.size() > max_nodes)
      reject_list(list, "is too long");
  }
  if (nodes.empty()) reject_list(list, "is empty");
  return nodes;
}

}  // namespace unisono
