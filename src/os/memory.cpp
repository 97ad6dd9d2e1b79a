#include "unisono/memory.hpp"

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <memory>

namespace unisono {

void prefer_huge_pages([[maybe_unused]] const Buffer& buffer) {
#ifdef __linux__
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  void* start = buffer.data;
  std::size_t size = buffer.bytes();
  // If madvise fails, the buffer keeps regular pages.
  if (std::align(page, page, start, size) != nullptr)
    madvise(start, size - size % page, MADV_HUGEPAGE);
#endif
}

}  // namespace unisono
