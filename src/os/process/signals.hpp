// Signals by name, since their numbers differ between systems.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

namespace unisono::os {

/// The signals that can stop a job on any system, such as "SIGTERM".
std::vector<std::string_view> list_signal_names();
/// Returns nullopt if this system has no such signal.
std::optional<int> find_signal(std::string_view name);
/// Returns "SIGTERM" for a signal that is not in list_signal_names().
std::string_view get_signal_name(int signal);
/// Sends the signal to this process, or SIGTERM if this system has no such signal. On Windows, this
/// terminates the process.
void signal_this_process(std::string_view name);

}  // namespace unisono::os
