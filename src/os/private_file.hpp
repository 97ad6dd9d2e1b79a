// Small files that only their owner can read, and that are written atomically.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace unisono::os {

std::filesystem::path get_home_directory();
/// A path in the system's temporary directory, with a per-user prefix before `name`.
std::filesystem::path get_temporary_path(std::string_view name);

/// Does nothing if it exists.
void create_private_directory(const std::filesystem::path& path);
enum class IfExists : std::uint8_t { keep, replace };
/// Also creates the parent directory.
void write_private_file(const std::filesystem::path& path, std::string_view data, IfExists mode);
/// Returns nullopt if the file is missing. Throws if another user owns it or can access it.
std::optional<std::string> read_private_file(const std::filesystem::path& path);

}  // namespace unisono::os
