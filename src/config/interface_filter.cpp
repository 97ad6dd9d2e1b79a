#include "config/interface_filter.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace unisono {
namespace {

bool matches_entry(const os::Interface& candidate, const std::string& entry, bool is_exact) {
  const auto slash = entry.find('/');
  const std::string host = entry.substr(0, slash);
  if (os::parse_address(host)) {
    const auto bits = slash == std::string::npos ? 128 : parse_integer(entry.substr(slash + 1));
    return bits && *bits >= 0 && *bits <= 128 &&
           os::is_same_subnet(candidate.host, host, static_cast<int>(*bits));
  }
  const std::string name = normalize(candidate.name);
  return is_exact ? name == entry : name.starts_with(entry);
}

}  // namespace

std::vector<os::Interface> select_interfaces(const std::vector<os::Interface>& interfaces,
                                             std::string_view list) {
  std::vector<bool> is_included(interfaces.size());
  std::vector<bool> is_excluded(interfaces.size());
  bool is_excluding = false;
  bool has_exact_prefix = false;
  bool has_inclusion = false;
  for (std::string_view item : split(list, ",")) {
    for (; item.starts_with('^') || item.starts_with('='); item = trim(item.substr(1)))
      (item[0] == '^' ? is_excluding : has_exact_prefix) = true;
    const std::string entry = normalize(item);
    // If an interface is named "eth1", that entry does not match eth10.
    const auto has_name = [&](const auto& other) { return normalize(other.name) == entry; };
    const bool is_exact = has_exact_prefix || std::ranges::any_of(interfaces, has_name);
    has_inclusion |= !is_excluding;
    for (std::size_t i = 0; i < interfaces.size(); ++i) {
      if (matches_entry(interfaces[i], entry, is_exact))
        (is_excluding ? is_excluded : is_included)[i] = true;
    }
  }
  std::vector<os::Interface> selected;
  for (std::size_t i = 0; i < interfaces.size(); ++i) {
    if ((is_included[i] || !has_inclusion) && !is_excluded[i]) selected.push_back(interfaces[i]);
  }
  return selected;
}

}  // namespace unisono
