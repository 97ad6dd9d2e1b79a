#include <windows.h>

#include <cstdint>
#include <cstdlib>

#include "os/shared_memory.hpp"
#include "os/sparse_memory.hpp"

namespace unisono::os {

// The section is backed by the paging file and committed at once. Its default security descriptor
// admits this user and the system, and "Local\" needs no privilege.
std::unique_ptr<SharedMemory> SharedMemory::create(std::size_t size, const std::string& label) {
  std::unique_ptr<SharedMemory> memory(new SharedMemory);
  memory->name_ = "Local\\unisono-" + label;
  const std::uint64_t wide_size = size;
  memory->section_ = CreateFileMappingA(INVALID_HANDLE_VALUE, nullptr, PAGE_READWRITE | SEC_COMMIT,
                                        static_cast<DWORD>(wide_size >> 32),
                                        static_cast<DWORD>(wide_size), memory->name_.c_str());
  if (memory->section_ == nullptr) return nullptr;
  memory->owns_name_ = true;
  if (GetLastError() == ERROR_ALREADY_EXISTS) return nullptr;
  memory->size_ = size;
  memory->data_ =
      static_cast<std::byte*>(MapViewOfFile(memory->section_, FILE_MAP_WRITE, 0, 0, size));
  return memory->data_ != nullptr ? std::move(memory) : nullptr;
}

std::unique_ptr<SharedMemory> SharedMemory::open(const std::string& name, std::size_t size) {
  HANDLE section = OpenFileMappingA(FILE_MAP_WRITE, FALSE, name.c_str());
  if (section == nullptr) return nullptr;
  std::unique_ptr<SharedMemory> memory(new SharedMemory);
  memory->size_ = size;
  memory->data_ = static_cast<std::byte*>(MapViewOfFile(section, FILE_MAP_WRITE, 0, 0, size));
  CloseHandle(section);
  return memory->data_ != nullptr ? std::move(memory) : nullptr;
}

void SharedMemory::remove(const std::string& /*label*/) {}  // The name is removed at process exit.

std::optional<std::uintmax_t> SharedMemory::get_free_bytes() { return std::nullopt; }

SharedMemory::~SharedMemory() {
  unlink();
  if (data_ != nullptr) UnmapViewOfFile(data_);
}

// The name exists while a handle is open, and the memory while a view is mapped.
void SharedMemory::unlink() {
  if (owns_name_) CloseHandle(section_);
  owns_name_ = false;
}

std::unique_ptr<SparseMemory> SparseMemory::open_companion(const std::string& name, Mode mode) {
  const bool is_owner = mode == Mode::create;
  const std::string companion_name = name + '+';
  const std::uint64_t wide_size = capacity;
  HANDLE section =
      is_owner ? CreateFileMappingA(INVALID_HANDLE_VALUE, nullptr, PAGE_READWRITE | SEC_RESERVE,
                                    static_cast<DWORD>(wide_size >> 32),
                                    static_cast<DWORD>(wide_size), companion_name.c_str())
               : OpenFileMappingA(FILE_MAP_WRITE, FALSE, companion_name.c_str());
  if (section == nullptr) return nullptr;
  const bool already_exists = is_owner && GetLastError() == ERROR_ALREADY_EXISTS;
  std::unique_ptr<SparseMemory> memory(new SparseMemory);
  memory->handle_ = reinterpret_cast<std::intptr_t>(section);
  memory->is_owner_ = is_owner;
  return already_exists ? nullptr : std::move(memory);
}

SparseMemory::~SparseMemory() {
  if (data_ != nullptr) UnmapViewOfFile(data_);
  CloseHandle(reinterpret_cast<HANDLE>(handle_));
}

void SparseMemory::unlink() {}  // Closing the last handle removes the name.

std::byte* SparseMemory::map() {
  if (data_ != nullptr) return data_;
  void* view = MapViewOfFile(reinterpret_cast<HANDLE>(handle_), FILE_MAP_WRITE, 0, 0, capacity);
  return data_ = static_cast<std::byte*>(view);
}

// Committing pages that another process has committed has no effect.
bool SparseMemory::commit(std::size_t size) {
  if (size <= committed_bytes_) return true;
  size = round_up(size, page);
  if (VirtualAlloc(data_ + committed_bytes_, size - committed_bytes_, MEM_COMMIT, PAGE_READWRITE) ==
      nullptr) {
    return false;
  }
  committed_bytes_ = size;
  return true;
}

const bool SparseMemory::can_make_private = false;

void SparseMemory::make_private(Bytes /*pages*/) { std::abort(); }

}  // namespace unisono::os
