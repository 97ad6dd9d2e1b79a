#include "group.hpp"

#include <ranges>
#include <vector>

#include "deferred_release.hpp"
#include "interpreter.hpp"
#include "weak_list.hpp"

namespace unisono::python {
namespace {

// Guarded by the GIL.
std::vector<std::weak_ptr<Group>>& get_open_groups() {
  static std::vector<std::weak_ptr<Group>> groups;
  return groups;
}

// Closes the newest first. After an interrupt it aborts the rest, and then rethrows the interrupt.
void close_groups(const std::vector<std::weak_ptr<Group>>& groups, bool abort_first) {
  std::exception_ptr interrupt;
  for (const auto& entry : std::views::reverse(groups)) {
    const auto group = entry.lock();
    if (!group) continue;
    try {
      if (abort_first || interrupt) group->abort();
      group->close();
    } catch (const Error& error) {
      fail_at_exit(error);
    } catch (...) {
      interrupt = std::current_exception();
    }
  }
  if (interrupt) std::rethrow_exception(interrupt);
}

}  // namespace

PyGroup::PyGroup(const std::function<Group()>& create_group) {
  register_exit_handlers();
  {
    const GilRelease gil_release;
    group_ = std::make_shared<Group>(create_group());
  }
  append_weak_pointer(get_open_groups(), group_);
}

PyGroup::~PyGroup() {
  if (!group_) return;
  // If destroyed while an exception propagates, abort: peers may never issue the pending calls.
  const bool is_unwinding = PyErr_Occurred() != nullptr;
  const nb::error_scope saved_exception;
  {
    const GilRelease gil_release;
    if (is_unwinding) group_->abort();
    group_.reset();
  }
  release_completed_resources();
}

void PyGroup::close(bool abort_first) const {
  {
    const GilRelease gil_release;
    if (abort_first) group_->abort();
    group_->close();
  }
  release_completed_resources();
}

bool PyGroup::close_all(bool abort_first) {
  const auto groups = std::exchange(get_open_groups(), {});
  {
    const GilRelease gil_release;
    close_groups(groups, abort_first);
  }
  release_completed_resources();
  return will_fail_at_exit();
}

}  // namespace unisono::python
