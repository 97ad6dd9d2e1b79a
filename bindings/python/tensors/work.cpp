#include "tensors/work.hpp"

#include "deferred_release.hpp"

namespace unisono::python::tensors {

TensorWork::~TensorWork() {
  if (stagings.empty() || last_operation.done()) return;
  release_after(last_operation, std::make_shared<decltype(stagings)>(std::move(stagings)));
}

void TensorWork::lift_blocking_fences() const {
  if (group) lift_preceding_fences(nb::cast<PyGroup&>(group).get(), position);
}

bool TensorWork::is_completed() const {
  if (last_operation.done()) return true;
  lift_blocking_fences();
  return false;
}

bool TensorWork::wait(Seconds timeout) const {
  lift_blocking_fences();
  const auto duration = timeout ? convert_seconds(*timeout) : std::chrono::milliseconds::max();
  const GilRelease gil_release;
  return last_operation.wait_for(duration);
}

std::shared_ptr<Fence> TensorWork::insert_fence() const {
  if (!group || last_operation.done()) return nullptr;
  const auto& owner = nb::cast<PyGroup&>(group);
  const Position fence_position{owner.collective_count, get_current_fence(owner.get())};
  const Work* outer = fence_position.fence ? &fence_position.fence->work : nullptr;
  try {
    const GilRelease gil_release;
    return std::make_shared<Fence>(owner.get(), owner->fence(outer), fence_position);
  } catch (const Error&) {
    return nullptr;  // The group is closing, so no collective can follow.
  }
}

void TensorWork::add_callback(nb::callable callback, bool is_ordered) {
  lift_blocking_fences();
  call_after(last_operation, std::move(callback), is_ordered ? insert_fence() : nullptr);
}

}  // namespace unisono::python::tensors
