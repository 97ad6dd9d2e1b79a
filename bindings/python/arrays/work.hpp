// `unisono.Work`, and waiting for several.
#pragma once

#include <list>

#include "arrays/array.hpp"
#include "unisono/work.hpp"

namespace unisono::python::arrays {

class PyWork {
 public:
  explicit PyWork(Work work = {}, std::list<Array> arrays = {},
                  std::function<nb::object()> make_result = nullptr)
      : work_(std::move(work)), arrays_(std::move(arrays)), make_result_(std::move(make_result)) {}
  PyWork(PyWork&&) = default;
  PyWork& operator=(PyWork&&) = delete;
  ~PyWork();

  [[nodiscard]] const Work& get() const { return work_; }
  bool wait(Seconds timeout);
  /// Call it once the operation is done.
  void release_arrays() { const auto released = std::exchange(arrays_, {}); }
  /// Waits, and returns what `make_result` returned at the first call, or None without one.
  nb::object get_result();

 private:
  Work work_;
  std::list<Array> arrays_;
  std::function<nb::object()> make_result_;
  nb::object result_;
};

void bind_work(nb::module_& module);

}  // namespace unisono::python::arrays
