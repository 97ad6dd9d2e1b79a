#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "os/fork.hpp"
#include "os/standard_streams.hpp"

namespace unisono::os {
namespace {

std::atomic<unsigned> generation{0};

struct Registry {
  std::mutex mutex;  // Held across fork, so that a child sees every open descriptor.
  std::vector<bool> is_open;
};

// Never destroyed: fork handlers cannot be removed, and sockets may close during exit.
Registry& get_registry() {
  static Registry* const instance = [] {
    pthread_atfork([] { get_registry().mutex.lock(); }, [] { get_registry().mutex.unlock(); },
                   [] {
                     auto& is_open = get_registry().is_open;
                     for (std::size_t fd = 0; fd < is_open.size(); ++fd) {
                       if (is_open[fd]) ::close(static_cast<int>(fd));
                     }
                     is_open.clear();
                     ++generation;
                     get_registry().mutex.unlock();
                   });
    return new Registry;
  }();
  return *instance;
}

}  // namespace

ForkGuard::ForkGuard() : generation_(generation) { get_registry(); }

bool ForkGuard::is_forked() const {
  return generation.load(std::memory_order_relaxed) != generation_;
}

std::intptr_t open_unforked(const std::function<std::intptr_t()>& open) {
  Registry& registry = get_registry();
  const std::lock_guard lock(registry.mutex);
  reserve_standard_descriptors();
  const std::intptr_t descriptor = open();
  if (descriptor >= 0) {
    const auto index = static_cast<std::size_t>(descriptor);
    if (registry.is_open.size() <= index) registry.is_open.resize(index + 1);
    registry.is_open[index] = true;
  }
  return descriptor;
}

void close_unforked(std::intptr_t descriptor, const std::function<void()>& close) {
  Registry& registry = get_registry();
  const std::lock_guard lock(registry.mutex);
  registry.is_open[static_cast<std::size_t>(descriptor)] = false;
  close();
}

}  // namespace unisono::os
