#include "config/settings.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "config/interface_filter.hpp"
#include "config/url.hpp"

namespace unisono {
namespace {

[[noreturn]] void reject_value(const char* name, std::string_view value,
                               std::string_view expected) {
  throw_error(ErrorKind::invalid_argument, "{} is '{}', but must be {}", name, value, expected);
}

std::vector<std::uint16_t> parse_ports(const std::string& text) {
  if (text.empty()) return {};
  const std::size_t dash = text.find_first_of("-:");
  const auto first = parse_integer(text.substr(0, dash));
  const auto last = dash == std::string::npos ? first : parse_integer(text.substr(dash + 1));
  if (!first || !last || *first < 1 || *last < *first || *last > 65535)
    reject_value("UNISONO_PORTS", text, "a range of ports such as 40000-40099");
  std::vector<std::uint16_t> ports;
  for (auto port = *first; port <= *last; ++port) ports.push_back(static_cast<std::uint16_t>(port));
  return ports;
}

// Prefixes the parser's error message with `name`.
template <class Parse>
auto parse_variable(const char* name, const std::string& text, Parse parse) {
  try {
    return parse(text);
  } catch (const Error& error) {
    throw_error(ErrorKind::invalid_argument, "{}: {}", name, error.what());
  }
}

}  // namespace

std::string Variables::get_string(const char* name) const {
  return std::string(trim(get_value(name).value_or("")));
}

std::optional<int> Variables::get_integer(const char* name, int min_value, int max_value) const {
  const std::string text = get_string(name);
  if (text.empty()) return std::nullopt;
  const auto value = parse_integer(text);
  if (!value || *value < min_value || *value > max_value)
    reject_value(name, text, format_text("an integer from {} to {}", min_value, max_value));
  return static_cast<int>(*value);
}

bool Variables::is_true(const char* name) const {
  const std::string text = normalize(get_string(name));
  return text == "1" || text == "true" || text == "yes" || text == "on";
}

bool Variables::get_boolean(const char* name) const {
  const std::string text = normalize(get_string(name));
  if (text.empty() || text == "0" || text == "false" || text == "no" || text == "off") return false;
  if (!is_true(name)) reject_value(name, get_string(name), "1 or 0");
  return true;
}

std::string_view describe_encryption(Encryption encryption) {
  if (encryption == Encryption::remote) return "unset";
  return encryption == Encryption::all ? "1" : "0";
}

Settings Settings::from_environment(const Variables& variables) {
  Settings settings;
  const std::string transport = variables.get_string("UNISONO_TRANSPORT");
  if (const auto choice = normalize(transport); choice == "tcp") {
    settings.transport = TransportChoice::tcp;
  } else if (!choice.empty() && choice != "auto") {
    reject_value("UNISONO_TRANSPORT", transport, "'auto' or 'tcp'");
  }
  settings.interfaces = variables.get_string("UNISONO_INTERFACE");
  for (const char* name : {"SM_NETWORK_INTERFACE_NAME", "GLOO_SOCKET_IFNAME"}) {
    if (variables.has(name)) settings.suggested_interfaces = variables.get_string(name);
  }
  settings.address = variables.get_string("UNISONO_ADDRESS");
  if (!settings.address.empty() && !os::parse_address(settings.address))
    reject_value("UNISONO_ADDRESS", settings.address, "a numeric IP address");
  settings.ports = parse_ports(variables.get_string("UNISONO_PORTS"));
  settings.store = variables.get_string("UNISONO_STORE");
  if (!settings.store.empty()) parse_variable("UNISONO_STORE", settings.store, Url::parse);
  settings.token = variables.get_string("UNISONO_TOKEN");
  if (variables.has("UNISONO_ENCRYPT")) {
    settings.encryption =
        variables.get_boolean("UNISONO_ENCRYPT") ? Encryption::all : Encryption::none;
  }
  settings.stream_count = variables.get_integer("UNISONO_STREAMS", 1, max_stream_count);
  settings.trace = variables.get_string("UNISONO_TRACE");
  if (const auto launcher = variables.get_string("UNISONO_LAUNCHER"); !launcher.empty())
    settings.launcher_store = parse_variable("UNISONO_LAUNCHER", launcher, parse_endpoint);
  return settings;
}

std::vector<os::Interface> Settings::get_advertised_interfaces() const {
  if (!address.empty()) return {{"UNISONO_ADDRESS", address, 128}};
  return get_selected_interfaces();
}

std::vector<os::Interface> Settings::get_selected_interfaces() const {
  const auto all = os::list_interfaces();
  auto selected = select_interfaces(all, interfaces.empty() ? suggested_interfaces : interfaces);
  if (interfaces.empty())
    return std::ranges::all_of(selected, os::is_loopback, &os::Interface::host) ? all : selected;
  if (!selected.empty()) return selected;
  std::string available;
  for (const auto& entry : all)
    available += format_text("{}{} ({})", available.empty() ? "" : ", ", entry.name, entry.host);
  throw_error(ErrorKind::invalid_argument,
              "UNISONO_INTERFACE is '{}', which matches none of this host's interfaces: {}",
              interfaces, available);
}

}  // namespace unisono
