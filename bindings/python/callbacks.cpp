#include "callbacks.hpp"

#include <limits>

namespace unisono::python {
namespace {

thread_local const std::shared_ptr<Fence>* current_fence = nullptr;

bool is_ahead_of(const Position& position, const Fence* fence) {
  for (const Fence* outer = position.fence.get(); outer; outer = outer->position.fence.get()) {
    if (outer == fence) return true;
  }
  return position.sequence <= fence->position.sequence;
}

// Takes over the reference to `callback`, and drops it after the fence is lifted: it may own the
// group, whose destructor waits for the fence.
void run_callback(PyObject* callback, const Fence* fence) {
  const auto lift_fence = [&] {
    if (fence != nullptr) fence->work.lift();
  };
  if (Py_IsInitialized() == 0) return lift_fence();  // Python would terminate this thread.
  const nb::gil_scoped_acquire gil;
  const nb::object function = nb::steal(callback);
  try {
    function();
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(function);
  }
  if (fence == nullptr) return;
  const GilRelease gil_release;
  lift_fence();
}

}  // namespace

std::shared_ptr<Fence> get_current_fence(const Group* group) {
  const Fence* fence = current_fence != nullptr ? current_fence->get() : nullptr;
  const bool is_active = fence != nullptr && fence->group == group && !fence->work.done();
  return is_active ? *current_fence : nullptr;
}

void lift_preceding_fences(const Group* group, const Position& position) {
  for (auto fence = get_current_fence(group); fence && !is_ahead_of(position, fence.get());
       fence = fence->position.fence) {
    const GilRelease gil_release;
    fence->work.lift();
  }
}

void lift_fences() {
  if (current_fence != nullptr)
    lift_preceding_fences((*current_fence)->group, {std::numeric_limits<std::uint64_t>::max()});
}

void call_after(const Work& work, nb::callable callback, std::shared_ptr<Fence> fence) {
  PyObject* function = callback.release().ptr();
  const GilRelease gil_release;
  work.then([function, fence = std::move(fence)](const std::exception_ptr& /*error*/) {
    // Without a fence, a callback that runs inline belongs to the enclosing callback.
    const auto* outer_fence = std::exchange(current_fence, fence ? &fence : current_fence);
    run_callback(function, fence.get());
    current_fence = outer_fence;
  });
}

}  // namespace unisono::python
