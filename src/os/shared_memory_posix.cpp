#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <thread>
#include <utility>
#include <vector>

#include "os/shared_memory.hpp"
#include "os/sparse_memory.hpp"
#include "os/standard_streams.hpp"

namespace unisono::os {
namespace {

constexpr char sparse_suffix = '+';

std::string get_object_name(const std::string& label) { return "/unisono-" + label; }

int open_object(const std::string& name, int flags) {
  reserve_standard_descriptors();
  return shm_open(name.c_str(), flags, 0600);
}

bool reserve_pages(int file, [[maybe_unused]] off_t start_offset, off_t size) {
#ifdef __linux__
  int status = EINTR;
  while (status == EINTR) status = posix_fallocate(file, start_offset, size - start_offset);
  return status == 0;
#else
  // Ordinary swap-backed memory, which cannot fill up. Its size can be set only once.
  struct stat status{};
  return (fstat(file, &status) == 0 && status.st_size >= size) || ftruncate(file, size) == 0;
#endif
}

// Pages are allocated one by one, so concurrent reservations can all fail although some would fit.
bool reserve_with_retry(int file, off_t size) {
  for (int retries_left = 6; !reserve_pages(file, 0, size); --retries_left) {
    if (retries_left == 0) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(generate_random_number() % 20'000));
  }
  return true;
}

std::byte* map_file(int file, std::size_t size) {
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return address == MAP_FAILED ? nullptr : static_cast<std::byte*>(address);
}

}  // namespace

std::unique_ptr<SharedMemory> SharedMemory::create(std::size_t size, const std::string& label) {
  std::unique_ptr<SharedMemory> memory(new SharedMemory);
  memory->name_ = get_object_name(label);
  const int file = open_object(memory->name_, O_RDWR | O_CREAT | O_EXCL);
  if (file < 0) return nullptr;
  memory->owns_name_ = true;
  memory->size_ = size;
  if (reserve_with_retry(file, static_cast<off_t>(size))) memory->data_ = map_file(file, size);
  close(file);
  return memory->data_ != nullptr ? std::move(memory) : nullptr;
}

std::unique_ptr<SharedMemory> SharedMemory::open(const std::string& name, std::size_t size) {
  const int file = open_object(name, O_RDWR);
  if (file < 0) return nullptr;
  std::unique_ptr<SharedMemory> memory(new SharedMemory);
  memory->size_ = size;
  struct stat status{};
  if (fstat(file, &status) == 0 && status.st_size >= static_cast<off_t>(size))
    memory->data_ = map_file(file, size);
  close(file);
  return memory->data_ != nullptr ? std::move(memory) : nullptr;
}

void SharedMemory::remove(const std::string& label) {
  shm_unlink(get_object_name(label).c_str());
  shm_unlink((get_object_name(label) + sparse_suffix).c_str());
}

std::optional<std::uintmax_t> SharedMemory::get_free_bytes() {
  std::error_code error;
  const auto space = std::filesystem::space("/dev/shm", error);
  return error ? std::nullopt : std::optional(space.available);
}

SharedMemory::~SharedMemory() {
  unlink();
  if (data_ != nullptr) munmap(data_, size_);
}

void SharedMemory::unlink() {
  if (owns_name_) shm_unlink(name_.c_str());
  owns_name_ = false;
}

std::unique_ptr<SparseMemory> SparseMemory::open_companion(const std::string& name, Mode mode) {
  const bool is_owner = mode == Mode::create;
  // Exceeding RLIMIT_FSIZE raises a signal, and a limited address space is left to the application.
  for (const auto resource : {RLIMIT_FSIZE, RLIMIT_AS}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY) return nullptr;
  }
  const std::string companion_name = name + sparse_suffix;
  const int file = open_object(companion_name, O_RDWR | (is_owner ? O_CREAT | O_EXCL : 0));
  if (file < 0) return nullptr;
  std::unique_ptr<SparseMemory> memory(new SparseMemory);
  memory->handle_ = file;
  memory->is_owner_ = is_owner;
  if (is_owner) memory->name_ = companion_name;
  return !is_owner || ftruncate(file, capacity) == 0 ? std::move(memory) : nullptr;
}

SparseMemory::~SparseMemory() {
  unlink();
  if (data_ != nullptr) munmap(data_, capacity);
  close(static_cast<int>(handle_));
}

void SparseMemory::unlink() {
  if (!name_.empty()) shm_unlink(std::exchange(name_, {}).c_str());
}

std::byte* SparseMemory::map() {
  if (data_ != nullptr) return data_;
  data_ = map_file(static_cast<int>(handle_), capacity);
#ifdef MADV_DONTDUMP
  if (data_ != nullptr)
    madvise(data_, capacity, MADV_DONTDUMP);  // A core dump would commit every page.
#endif
  return data_;
}

bool SparseMemory::commit(std::size_t size) {
  if (!is_owner_ || size <= committed_bytes_) return true;
  if (!reserve_pages(static_cast<int>(handle_), static_cast<off_t>(committed_bytes_),
                     static_cast<off_t>(size))) {
    return false;
  }
  committed_bytes_ = size;
  return true;
}

const bool SparseMemory::can_make_private = true;

// A private mapping of the same pages preserves other threads' concurrent writes to other data in
// them. macOS does not support one for shared memory.
void SparseMemory::make_private(Bytes pages) {
  const auto remap = [&](int flags, int file, off_t offset) {
    return mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | flags,
                file, offset) != MAP_FAILED;
  };
#ifdef __linux__
  if (!remap(0, static_cast<int>(handle_), pages.data() - data_)) return;
  for (std::size_t offset = 0; offset < pages.size(); offset += 4 * KiB) {
    // Compilers reduce an atomic add of 0 to a load, which would not trigger copy-on-write.
    auto* byte = reinterpret_cast<volatile unsigned char*>(&pages[offset]);
    for (unsigned char expected = *byte; !__atomic_compare_exchange_n(
             byte, &expected, expected, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);) {
    }
  }
#else
  const std::vector<std::byte> contents(pages.begin(), pages.end());
  if (remap(MAP_ANON, -1, 0)) copy_bytes(pages.data(), contents.data(), pages.size());
#endif
}

}  // namespace unisono::os
