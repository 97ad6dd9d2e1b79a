#include "tensors/call.hpp"

#include "deferred_release.hpp"
#include "tensors/attributes.hpp"

namespace unisono::python::tensors {
namespace {

// c10d's default is -1 ms. pybind11 converts timedelta.max to a large negative value.
std::optional<std::chrono::milliseconds> parse_timeout(nb::handle timedelta) {
  if (nb::cast<int>(get_attribute<"days">(timedelta)) == -1) return std::nullopt;
  const auto seconds = nb::cast<double>(call_method<"total_seconds">(timedelta));
  if (seconds < -1e9) return std::chrono::milliseconds::max();
  return seconds > 0 ? std::optional(convert_seconds(seconds)) : std::nullopt;
}

void append_tensors(nb::list& list, nb::handle tensors) {
  if (!PyList_Check(tensors.ptr()) && !PyTuple_Check(tensors.ptr())) return list.append(tensors);
  for (const nb::handle item : tensors) append_tensors(list, item);
}

nb::list list_tensors(nb::handle tensors) {
  nb::list list;
  if (tensors) append_tensors(list, tensors);
  return list;
}

}  // namespace

TensorCall::TensorCall(PyGroup& group, nb::handle options)
    : group_(group),
      is_collective_(true),
      returns_work_(is_true(get_attribute<"asyncOp">(options))),
      options_{.async = returns_work_,
               .timeout = parse_timeout(get_attribute<"timeout">(options))} {}

// As in Gloo, the timeout starts at wait(), and a message may be shorter than the buffer.
TensorCall::TensorCall(PyGroup& group)
    : group_(group),
      is_collective_(false),
      returns_work_(true),
      options_{.async = true, .timeout_starts_at_wait = true, .allows_shorter_message = true} {}

Reduction TensorCall::parse_reduction(nb::handle options) {
  const nb::object op = get_attribute<"reduceOp">(options);
  // A comparison is faster than reading the value, whose enumeration has the order of ReduceOp.
  static PyObject* sum = nullptr;
  if (sum == nullptr) sum = get_attribute<"SUM">(op).release().ptr();
  const int value =
      op.equal(nb::handle(sum)) ? 0 : nb::cast<int>(nb::int_(get_attribute<"op">(op)));
  if (value >= reduce_op_count) throw_argument_error("unknown reduction {}", value);
  reduce_op_ = static_cast<ReduceOp>(value);
  if (reduce_op_ != ReduceOp::premultiplied_sum) return *reduce_op_;
  return {*reduce_op_, nb::cast<double>(nb::float_(call_method<"__getstate__">(op)[1]))};
}

TensorStaging& TensorCall::add_operation() { return work_.stagings.emplace_back(reduce_op_); }

void TensorCall::prepare() {
  release_completed_resources();
  for (const TensorStaging& staging : work_.stagings) {
    if (!staging.get_device_tensors().empty()) options_.async = options_.validates_only = true;
  }
  if (!is_collective_) return;
  work_.position.fence = get_current_fence(group_.get());
  if (work_.position.fence) options_.ahead_of = &work_.position.fence->work;
}

nb::object TensorCall::describe_device_call(nb::handle outputs) const {
  nb::list entries;
  std::size_t bytes = 0;
  for (const TensorStaging& staging : work_.stagings) {
    bytes += staging.get_max_bytes();
    for (const auto& [tensor, access] : staging.get_device_tensors()) {
      entries.append(
          nb::make_tuple(tensor.argument, tensor.object, is_read(access), is_written(access)));
    }
  }
  return nb::make_tuple(entries, list_tensors(outputs), bytes);
}

nb::object TensorCall::finish(nb::handle outputs) {
  if (options_.validates_only) return describe_device_call(outputs);
  if (is_collective_) work_.position.sequence = ++group_.collective_count;
  if (!returns_work_) return nb::none();
  work_.outputs = list_tensors(outputs);
  if (is_collective_ && options_.async) work_.group = nb::find(group_);
  return nb::cast(std::move(work_));
}

}  // namespace unisono::python::tensors
