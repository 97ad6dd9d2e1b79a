// This process's standard streams, by their descriptors.
#pragma once

#include <string_view>

namespace unisono::os {

inline constexpr int standard_output = 1;
inline constexpr int standard_error = 2;

bool is_terminal(int stream);
/// Whether `stream` is a terminal that supports ANSI colors, and NO_COLOR is not set.
bool supports_color(int stream);
/// Whether writes to the two streams can interleave in one file, pipe or terminal.
bool is_same_file(int first_stream, int second_stream);
/// Unbuffered and untranslated. Blocks while the stream is full, and throws if a write fails.
void write_all(int stream, std::string_view bytes);

}  // namespace unisono::os
