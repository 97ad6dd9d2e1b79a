// Implements `unisono.Group`: a group that is closed before the interpreter finalizes.
#pragma once

#include <functional>
#include <memory>

#include "unisono/group.hpp"

namespace unisono::python {

class PyGroup {
 public:
  /// Runs `create_group` without the GIL.
  explicit PyGroup(const std::function<Group()>& create_group);
  /// Another handle of `group`, with its own collective_count.
  explicit PyGroup(std::shared_ptr<Group> group) : group_(std::move(group)) {}
  PyGroup(PyGroup&&) = default;
  PyGroup& operator=(PyGroup&&) = delete;
  ~PyGroup();

  [[nodiscard]] Group* get() const { return group_.get(); }
  [[nodiscard]] PyGroup create_alias() const { return PyGroup(group_); }
  Group* operator->() const { return get(); }
  void close(bool abort_first) const;
  /// Returns will_fail_at_exit().
  static bool close_all(bool abort_first);

  std::uint64_t collective_count = 0;  // Of the calls on tensors. Guarded by the GIL.

 private:
  std::shared_ptr<Group> group_;
};

}  // namespace unisono::python
