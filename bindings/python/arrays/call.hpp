// One call from Python. Its arrays stay referenced until the operation completes, even if it is
// never awaited. This code runs with the GIL, so the library's threads never call into Python.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "arrays/work.hpp"
#include "unisono/options.hpp"

namespace unisono::python::arrays {

using Wildcard = std::optional<int>;  // A rank or a tag. None matches any.

class PyCall {
 public:
  PyCall(std::string_view operation, bool is_async, Seconds timeout);

  Buffer acquire_input(nb::handle object, std::string_view name) {
    return acquire_array(object, {operation_, name, false});
  }
  Buffer acquire_output(nb::handle object, std::string_view name) {
    return acquire_array(object, {operation_, name, true});
  }
  /// Whether `object` is a list or tuple, which holds one array per rank.
  static bool is_list(nb::handle object) {
    return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
  }
  std::vector<ConstBuffer> acquire_input_list(nb::handle list, std::string_view name);
  std::vector<Buffer> acquire_output_list(nb::handle list, std::string_view name);
  /// Call it after acquiring the arrays: their type restricts the valid operators.
  [[nodiscard]] Reduction parse_reduction(std::string_view name, double factor = 1) const;
  /// Throws unless the last array has the same number of whole elements for each rank.
  void check_even_split(int rank_count) const;
  /// Lets the next array have another type than the previous one.
  void allow_other_type() { last_array_ = nullptr; }
  /// Returns an empty span for None.
  std::span<float> acquire_residual(nb::handle object);

  /// Runs `start()` without the GIL, and returns a `unisono.Work`.
  template <class Start>
  nb::object run(Start start) {
    Work work = [&] {
      const GilRelease gil_release;
      return start();
    }();
    return wrap_work(std::move(work));
  }

  CallOptions options;

 private:
  Buffer acquire_array(nb::handle object, const ArgumentInfo& argument);
  template <class BufferType>
  std::vector<BufferType> acquire_list(nb::handle list, ArgumentInfo argument);
  nb::object wrap_work(Work work);

  std::string_view operation_;
  // A blocking call with two arrays allocates nothing.
  std::optional<Array> first_array_;
  std::optional<Array> second_array_;
  std::list<Array> heap_arrays_;
  const Array* last_array_ = nullptr;
};

}  // namespace unisono::python::arrays
