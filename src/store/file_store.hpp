#pragma once

#include <filesystem>
#include <memory>

#include "unisono/store.hpp"

namespace unisono {

/// Like KeyValueStore::in_file(), but the last user to close the file removes it.
std::shared_ptr<KeyValueStore> open_transient_file_store(const std::filesystem::path& path);

}  // namespace unisono
