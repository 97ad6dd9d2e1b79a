// Colored output, on terminals only.
#pragma once

#include "base/text.hpp"
#include "os/process/terminal.hpp"

namespace unisono::cli {

/// The values are ANSI SGR codes.
enum class Color : std::uint8_t { red = 31, green, yellow, blue, magenta, cyan };

inline std::string apply_color(std::string_view text, Color color, int stream) {
  if (!os::supports_color(stream)) return std::string(text);
  return format_text("\x1b[{}m{}\x1b[0m", static_cast<int>(color), text);
}

}  // namespace unisono::cli
