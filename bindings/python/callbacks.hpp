// Runs Python callbacks when operations complete, and orders the collectives that they issue.
//
// A callback that issues a collective races with the thread that issues the next one, so ranks
// could use different orders. NCCL has no such race, since its futures are complete from the start.
// A fence after the callback's operation gives the same order as there.
#pragma once

#include <memory>

#include "interpreter.hpp"
#include "unisono/group.hpp"

namespace unisono::python {

struct Fence;

/// The position of a collective in its group's order.
struct Position {
  std::uint64_t sequence = 0;
  /// Set if a callback issued it ahead of that callback's fence.
  std::shared_ptr<Fence> fence = nullptr;
};

struct Fence {
  const Group* group;
  Work work;
  Position position;  // Its sequence is that of the latest collective issued before it.
};

/// The fence of the callback that this thread is running, if it is in `group` and not lifted.
std::shared_ptr<Fence> get_current_fence(const Group* group);
/// Call this before waiting for the pending collective at `position`: if this thread's fences
/// precede it, they are lifted. Requires the GIL.
void lift_preceding_fences(const Group* group, const Position& position);
/// Lifts all of this thread's fences. Requires the GIL.
void lift_fences();
/// Calls `callback()` with the GIL after `work` has completed, and then lifts `fence`, which may
/// be null. Requires the GIL.
void call_after(const Work& work, nb::callable callback, std::shared_ptr<Fence> fence);

}  // namespace unisono::python
