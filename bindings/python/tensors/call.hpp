// One call on tensors from Python. Everything here requires the GIL.
#pragma once

#include <optional>

#include "group.hpp"
#include "tensors/work.hpp"

namespace unisono::python::tensors {

class TensorCall {
 public:
  /// A collective. `options` is one of c10d's option structs.
  TensorCall(PyGroup& group, nb::handle options);
  /// A send or receive, which is always asynchronous.
  explicit TensorCall(PyGroup& group);

  /// Reads `options.reduceOp`. Call it before add_operation().
  Reduction parse_reduction(nb::handle options);
  /// Appends an operation, whose tensors the caller then adds to the result.
  TensorStaging& add_operation();

  /// Calls `start(index, options)` for each operation, without the GIL. Returns a TensorWork whose
  /// result is the tensors in `outputs`, or None if the call is blocking. If a tensor is on a
  /// device, the operations are only validated, and this returns describe_device_call().
  template <class Start>
  nb::object run(nb::handle outputs, Start start) {
    prepare();
    {
      const GilRelease gil_release;
      std::size_t index = 0;
      for (TensorStaging& staging : work_.stagings) {
        // The pointer is not owning: destroying the staging requires the GIL.
        options_.staging = {std::shared_ptr<Staging>(), staging.has_copies() ? &staging : nullptr};
        work_.last_operation = start(index++, options_);
      }
    }
    return finish(outputs);
  }

 private:
  void prepare();
  nb::object finish(nb::handle outputs);
  /// A `_core.DeviceCall`.
  [[nodiscard]] nb::object describe_device_call(nb::handle outputs) const;

  PyGroup& group_;
  bool is_collective_;
  bool returns_work_;
  CallOptions options_;
  std::optional<ReduceOp> reduce_op_;
  TensorWork work_;
};

}  // namespace unisono::python::tensors
