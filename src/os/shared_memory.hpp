// Memory that other processes of this user can map by name.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/bytes.hpp"
#include "os/system.hpp"

namespace unisono::os {

class SharedMemory {
 public:
  /// The hexadecimal digits in a label. macOS limits a name to 31 characters.
  static constexpr std::size_t label_digits = 20;

  /// Creates zeroed memory named after a random `label`. Its pages are reserved, so that a full
  /// /dev/shm fails here instead of raising SIGBUS later. Returns null on failure.
  static std::unique_ptr<SharedMemory> create(
      std::size_t size, const std::string& label = generate_random_hex(label_digits));
  /// Removes the name that a killed process may have left behind.
  static void remove(const std::string& label);
  /// Maps another process's memory. Returns null if `name` does not exist on this host.
  static std::unique_ptr<SharedMemory> open(const std::string& name, std::size_t size);

  /// The free space, on systems that limit shared memory separately.
  static std::optional<std::uintmax_t> get_free_bytes();

  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] const std::string& get_name() const { return name_; }
  /// Removes the name, so that the memory is freed when its last user exits, even by a crash.
  void unlink();

 private:
  SharedMemory() = default;

  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  std::string name_;
  bool owns_name_ = false;
  [[maybe_unused]] void* section_ = nullptr;  // Windows: the handle that keeps the name alive.
};

}  // namespace unisono::os
