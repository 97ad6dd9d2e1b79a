// `_core.TensorWork`: a pending call on tensors. Everything here requires the GIL.
#pragma once

#include <list>

#include "callbacks.hpp"
#include "group.hpp"
#include "tensors/tensor_staging.hpp"

namespace unisono::python::tensors {

/// A call consists of one or more operations. Those of a group complete in order, and fail if an
/// earlier one has, so the last represents all.
class TensorWork {
 public:
  TensorWork() = default;
  TensorWork(TensorWork&&) = default;
  TensorWork& operator=(TensorWork&&) = delete;
  ~TensorWork();

  [[nodiscard]] bool is_completed() const;
  /// Returns false at `timeout`. Throws the call's error.
  [[nodiscard]] bool wait(Seconds timeout) const;
  /// Calls `callback()` once wait() would not block. If `is_ordered`, the collectives that it
  /// issues run before those that other threads issue from now on.
  void add_callback(nb::callable callback, bool is_ordered);

  Work last_operation;
  std::list<TensorStaging> stagings;  // One for each operation.
  nb::object outputs;
  nb::object group;  // The PyGroup of an asynchronous collective. Otherwise null.
  Position position;

 private:
  void lift_blocking_fences() const;
  [[nodiscard]] std::shared_ptr<Fence> insert_fence() const;
};

}  // namespace unisono::python::tensors
