#include "run/hosts/host_list.hpp"

#include <algorithm>
#include <fstream>
#include <ranges>

#include "base/text.hpp"
#include "commands.hpp"
#include "os/network.hpp"
#include "os/system.hpp"

namespace unisono::cli {
namespace {

int parse_positive_number(std::string_view text, std::string_view meaning, int max_value) {
  const auto number = parse_integer(text).value_or(0);
  if (number >= 1 && number <= max_value) return static_cast<int>(number);
  throw_error(ErrorKind::invalid_argument, "{} is '{}', but must be from 1 to {}", meaning, text,
              max_value);
}

// ssh would read a leading dash as an option, and may pass a name to a ProxyCommand's shell.
std::string check_name(std::string_view name, std::string_view meaning) {
  const auto is_valid = [](unsigned char character) {
    return std::isalnum(character) != 0 ||
           std::string_view("._-@%:").contains(static_cast<char>(character));
  };
  if (name.empty() || name.starts_with('-') || !std::ranges::all_of(name, is_valid))
    throw_error(ErrorKind::invalid_argument, "{:?} is not a valid {} name", name, meaning);
  return std::string(name);
}

// [USER@]HOST[:SLOTS], with brackets around an IPv6 address that has slots.
Host parse_host(std::string_view text) {
  Host host;
  if (const std::size_t at = text.rfind('@'); at != std::string_view::npos) {
    host.user = check_name(text.substr(0, at), "user");
    text.remove_prefix(at + 1);
  }
  const std::size_t colon = text.rfind(':');
  if (colon != std::string_view::npos &&
      (colon == text.find(':') || (colon > 0 && text[colon - 1] == ']'))) {
    host.slot_count = parse_positive_number(text.substr(colon + 1), "the slot count", max_ranks);
    text = text.substr(0, colon);
  }
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  host.name = check_name(text, "host");
  if (os::is_ipv6(host.name) && !os::parse_address(host.name.substr(0, host.name.find('%'))))
    throw_error(ErrorKind::invalid_argument, "'{}' is neither HOST:SLOTS nor IPv6", text);
  return host;
}

// Open MPI allows spaces around "=".
std::vector<std::string> split_fields(std::string_view line) {
  std::vector<std::string> fields;
  for (const std::string_view word : split(line, " \t")) {
    if (fields.empty() || !(word.starts_with('=') || fields.back().ends_with('=')))
      fields.emplace_back();
    fields.back() += word;
  }
  return fields;
}

Host parse_line(std::string_view line) {
  const std::vector<std::string> fields = split_fields(line);
  Host host = parse_host(fields[0]);
  std::optional<int> max_slot_count;
  for (const std::string_view field : std::span(fields).subspan(1)) {
    const std::size_t equals = field.find('=');
    std::string key = equals == std::string_view::npos ? "" : normalize(field.substr(0, equals));
    std::ranges::replace(key, '-', '_');
    const std::string_view value = field.substr(equals + 1);
    if (key == "slots" || key == "cpu" || key == "count") {
      if (host.slot_count) throw_error(ErrorKind::invalid_argument, "it has two slot counts");
      host.slot_count = parse_positive_number(value, key, max_ranks);
    } else if (key == "max_slots" || key == "slots_max" || key == "max_cpu" || key == "max_count") {
      max_slot_count = parse_positive_number(value, key, max_ranks);
    } else if (key == "user" || key == "username" || key == "user_name") {
      host.user = check_name(value, "user");
    } else if (key == "port") {
      host.port = parse_positive_number(value, key, 65535);
    } else if (key == "binding" || key == "ifhn") {
      throw_error(ErrorKind::invalid_argument, "{} is not supported; use {}", key,
                  key == "binding" ? "--numa-binding" : "UNISONO_INTERFACE");
    } else {
      throw_error(ErrorKind::invalid_argument,
                  "{:?} is not one of slots=N, max_slots=N, user=NAME and port=N", field);
    }
  }
  if (!host.slot_count) host.slot_count = max_slot_count;  // As in Open MPI.
  return host;
}

void add_host(std::vector<Host>& hosts, Host host) {
  const auto existing = std::ranges::find_if(hosts, [&](const Host& other) {
    return normalize(other.name) == normalize(host.name) && other.user == host.user &&
           other.port == host.port;
  });
  if (existing == hosts.end()) return hosts.push_back(std::move(host));
  existing->slot_count = existing->slot_count.value_or(1) + host.slot_count.value_or(1);
}

}  // namespace

std::vector<Host> parse_host_list(std::string_view text) {
  std::vector<Host> hosts;
  try {
    for (const std::string_view entry : split(text, ", \t\n")) add_host(hosts, parse_host(entry));
  } catch (const Error& error) {
    throw_error(ErrorKind::invalid_argument, "--hosts is '{}': {}", text, error.what());
  }
  if (hosts.empty()) throw_error(ErrorKind::invalid_argument, "--hosts lists no host");
  return hosts;
}

// A stream, unlike os::read_file(), also reads a pipe such as the shell's <(...).
std::vector<Host> read_host_file(const std::string& path) {
  std::ifstream file(os::to_path(path), std::ios::binary);
  if (!file) {
    throw_error(ErrorKind::invalid_argument, "cannot read the host file {}: {}", path,
                std::generic_category().message(errno));
  }
  std::vector<Host> hosts;
  int line_number = 0;
  for (std::string text; std::getline(file, text);) {
    constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
    if (++line_number == 1 && text.starts_with(byte_order_mark))
      text.erase(0, byte_order_mark.size());
    if (text.contains('\0'))
      throw_error(ErrorKind::invalid_argument, "{} is not UTF-8 text; save it as UTF-8", path);
    for (std::string_view line : split(text, "\r")) {
      line = trim(line.substr(0, std::min(line.find('#'), line.find("//"))));
      try {
        if (!line.empty()) add_host(hosts, parse_line(line));
      } catch (const Error& error) {
        throw_error(ErrorKind::invalid_argument, "{}, line {}: {}", path, line_number,
                    error.what());
      }
    }
  }
  if (hosts.empty()) throw_error(ErrorKind::invalid_argument, "{} lists no host", path);
  return hosts;
}

}  // namespace unisono::cli
