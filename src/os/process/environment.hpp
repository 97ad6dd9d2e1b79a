// This process's environment, and the programs on its PATH.
#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace unisono::os {

using Environment = std::map<std::string, std::string>;

Environment read_environment();
/// Call it before starting any thread.
void set_environment_variable(const std::string& name, const std::string& value);
/// Does nothing if PATH contains `directory`.
void prepend_to_search_path(const std::filesystem::path& directory);
/// Whether `program` is the path of an executable file, or the name of one on PATH.
bool is_program(const std::string& program);

}  // namespace unisono::os
