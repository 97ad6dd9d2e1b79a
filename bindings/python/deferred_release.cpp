#include "deferred_release.hpp"

#include <atomic>
#include <utility>

namespace unisono::python {
namespace {

struct DeferredResources {
  std::shared_ptr<void> resources;
  DeferredResources* next = nullptr;
};

// A stack that the library's threads push to. It is lock-free, because a mutex could be held during
// a fork.
std::atomic<DeferredResources*> completed_resources{nullptr};

}  // namespace

void release_after(const Work& work, std::shared_ptr<void> resources) noexcept {
  try {
    auto* node = new DeferredResources{std::move(resources)};
    work.then([node](const std::exception_ptr& /*error*/) {
      node->next = completed_resources;
      while (!completed_resources.compare_exchange_weak(node->next, node)) {
      }
    });
  } catch (const std::exception&) {
    // In a forked child the operation never completes, and its resources stay allocated.
  }
}

// A destructor can run Python code, which may re-enter here, so detach the stack first.
void release_completed_resources() {
  if (completed_resources == nullptr) return;
  for (DeferredResources* node = completed_resources.exchange(nullptr); node != nullptr;)
    delete std::exchange(node, node->next);
}

}  // namespace unisono::python
