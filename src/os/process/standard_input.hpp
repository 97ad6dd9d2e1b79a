// Reads and replaces this process's standard input.
#pragma once

#include <optional>
#include <string>

#include "base/time.hpp"

namespace unisono::os {

inline constexpr int standard_input = 0;

/// Returns up to 64 KiB, "" at the end of the stream, or nullopt after `timeout`, which Windows
/// ignores. A background process waits for its terminal instead of being suspended.
std::optional<std::string> read_some(int descriptor, Millis timeout);

struct InputDiversion {
  int original_input;
  int pipe_write_end;
};

/// Makes standard input the read end of a new pipe. Children do not inherit the two results.
InputDiversion divert_standard_input();
void close_file(int descriptor);

}  // namespace unisono::os
