#include "config/url.hpp"

#include <algorithm>
#include <charconv>
#include <climits>

#include "base/text.hpp"

namespace unisono {
namespace {

std::string decode_percent_escapes(std::string_view text) {
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    unsigned char code = 0;
    const bool is_escape =
        text[i] == '%' && i + 2 < text.size() &&
        std::from_chars(&text[i + 1], &text[i + 1] + 2, code, 16).ptr == &text[i + 1] + 2 &&
        code != 0;
    result += is_escape ? static_cast<char>(code) : text[i];
    if (is_escape) i += 2;
  }
  return result;
}

// `remainder` is the text after "file:".
std::string parse_file_path(std::string_view remainder) {
  std::string path = decode_percent_escapes(remainder);
  const std::size_t slash_count = std::min(path.find_first_not_of("/\\"), path.size());
  const bool has_backslash = path.find('\\') < slash_count;
  path.erase(0, slash_count);
  const bool has_drive = path.size() > 2 && path[1] == ':' && (path[2] == '/' || path[2] == '\\');
  if (has_drive || has_backslash || slash_count > 3) std::ranges::replace(path, '\\', '/');
  if (path.empty() || has_drive || slash_count == 0) return path;
  if (slash_count == 1 || slash_count == 3) return "/" + path;
  if (slash_count == 2 && (path.starts_with("./") || path.starts_with("../"))) return path;
  if (slash_count == 2 && normalize(path).starts_with("localhost/"))
    return path.substr(path.find('/'));
  return "//" + path;
}

// Returns the text from '#' on: PyTorch treats it as a fragment, and inserts its query before it.
std::string_view read_query(Url& url, std::string_view query) {
  const std::size_t hash = std::min(query.find('#'), query.size());
  for (const std::string_view pair : split(query.substr(0, hash), "&")) {
    const std::size_t equals = std::min(pair.find('='), pair.size());
    const std::string key = normalize(pair.substr(0, equals));
    if (key != "rank" && key != "world_size") continue;
    const auto value = parse_integer(pair.substr(std::min(equals + 1, pair.size())));
    if (!value || *value < -1 || *value > INT_MAX)
      throw_error(ErrorKind::invalid_argument, "URL parameter '{}' must be an integer", pair);
    if (*value != -1) (key == "rank" ? url.rank : url.size) = static_cast<int>(*value);
  }
  return query.substr(hash);
}

}  // namespace

os::Address parse_endpoint(std::string_view text) {
  text = trim(text);
  std::string_view host = text;
  std::optional<std::string_view> port;
  if (const auto close = text.find(']'); text.starts_with('[') && close != std::string_view::npos) {
    host = text.substr(1, close - 1);
    if (close + 1 < text.size()) port = text[close + 1] == ':' ? text.substr(close + 2) : "?";
  } else if (const auto colon = text.find(':');
             colon == text.rfind(':') && colon != std::string_view::npos) {
    host = text.substr(0, colon);
    port = text.substr(colon + 1);
  }
  const auto number = port ? parse_integer(*port) : 0;
  os::Address address{std::string(trim(host))};
  if (address.host.empty() || address.host.find_first_of("/[] ") != std::string::npos ||
      (os::is_ipv6(address.host) && !os::parse_address(address.host)) || !number || *number < 0 ||
      *number > 65535) {
    throw_error(ErrorKind::invalid_argument, "'{}' is not HOST:PORT, or [IPv6 address]:PORT", text);
  }
  address.port = static_cast<std::uint16_t>(*number);
  return address;
}

Url Url::parse(std::string_view text) {
  text = trim(text);
  const std::size_t colon = text.find(':');
  const std::string scheme = normalize(text.substr(0, colon));
  if (colon == std::string_view::npos || (scheme != "env" && scheme != "tcp" && scheme != "file")) {
    throw_error(ErrorKind::invalid_argument, "'{}' does not start with env://, tcp:// or file://",
                text);
  }
  Url url;
  std::string remainder(text.substr(colon + 1));
  if (const auto query_start = remainder.rfind('?');
      query_start != std::string::npos && remainder.find('=', query_start) != std::string::npos) {
    remainder = remainder.substr(0, query_start) +
                std::string(read_query(url, std::string_view(remainder).substr(query_start + 1)));
  }
  if (scheme == "tcp") {
    url.scheme = Scheme::tcp;
    const auto parts = split(remainder, "/");
    if (parts.size() == 1) url.address = parse_endpoint(parts[0]);
    if (url.address.port == 0) {
      throw_error(ErrorKind::invalid_argument,
                  "'{}' is not tcp://HOST:PORT, or tcp://[IPv6 address]:PORT", text);
    }
  } else if (scheme == "file") {
    url.scheme = Scheme::file;
    url.path = parse_file_path(remainder);
    if (url.path.empty()) throw_error(ErrorKind::invalid_argument, "'{}' has no path", text);
  }
  return url;
}

}  // namespace unisono
