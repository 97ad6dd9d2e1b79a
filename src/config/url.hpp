// The URLs of PyTorch's init_method, as users write them and as PyTorch rewrites them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "os/network.hpp"

namespace unisono {

struct Url {
  enum class Scheme : std::uint8_t { env, tcp, file };

  /// Throws if `text` is malformed. The result is the same on every system.
  static Url parse(std::string_view text);

  Scheme scheme = Scheme::env;
  os::Address address = {};  // Its host may be a name.
  std::string path = {};     // "/tmp/f", "d:/tmp/f" or "//machine/share/f".
  std::optional<int> rank = std::nullopt;
  std::optional<int> size = std::nullopt;
};

/// Parses "host:port" or "[IPv6]:port". The port defaults to 0.
os::Address parse_endpoint(std::string_view text);

}  // namespace unisono
