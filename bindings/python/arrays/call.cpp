#include "arrays/call.hpp"

#include <format>

#include "deferred_release.hpp"
#include "staging/host_staging.hpp"

namespace unisono::python::arrays {

PyCall::PyCall(std::string_view operation, bool is_async, Seconds timeout)
    : options{.async = is_async}, operation_(operation) {
  if (timeout) options.timeout = convert_seconds(*timeout);
  release_completed_resources();
}

Buffer PyCall::acquire_array(nb::handle object, const ArgumentInfo& argument) {
  auto& slot = first_array_ ? second_array_ : first_array_;
  const Array& array = options.async || slot ? heap_arrays_.emplace_back(object, argument)
                                             : slot.emplace(object, argument);
  const ElementType& type = array.get_element_type();
  if (const Array* previous = std::exchange(last_array_, &array)) {
    if (previous->get_element_type().is_complex != type.is_complex)
      argument.throw_invalid_argument("must be complex if the other arrays are, and only then");
    if (previous->get_element_type().format != type.format)
      argument.throw_invalid_argument("must have the same dtype as the other arrays");
  }
  options.format = type.format;
  const auto& view = array.get_strided_view();
  if (!view) return array.get_buffer();
  if (argument.is_written && view->repeats_elements())
    argument.throw_invalid_argument("has several elements in a single memory location");
  if (!options.staging) options.staging = std::make_shared<HostStaging>();
  // An output may also be the input, so it is read too.
  return static_cast<HostStaging&>(*options.staging)
      .add_view(*view, array.get_buffer().type,
                argument.is_written ? Access::read_write : Access::read);
}

template <class BufferType>
std::vector<BufferType> PyCall::acquire_list(nb::handle list, ArgumentInfo argument) {
  std::vector<BufferType> buffers;
  for (const nb::handle item : list) {
    ++argument.index;
    buffers.emplace_back(acquire_array(item, argument));
  }
  return buffers;
}

std::vector<ConstBuffer> PyCall::acquire_input_list(nb::handle list, std::string_view name) {
  return acquire_list<ConstBuffer>(list, {operation_, name, false});
}

std::vector<Buffer> PyCall::acquire_output_list(nb::handle list, std::string_view name) {
  return acquire_list<Buffer>(list, {operation_, name, true});
}

Reduction PyCall::parse_reduction(std::string_view name, double factor) const {
  const ArgumentInfo argument{operation_, "op", false};
  const ElementType& type = last_array_->get_element_type();
  const bool selects_location = name == "min_location" || name == "max_location";
  if (selects_location && !has_location(type.type)) {
    argument.throw_invalid_argument(std::format(
        "is '{}', which needs a structured dtype of a value and a location: 'f8,i8', 'f4,i4', "
        "'i8,i8' or 'i4,i4'",
        name));
  }
  if (!selects_location && type.format != 0) {
    argument.throw_invalid_argument(std::format(
        "is '{}', which needs little-endian numbers of a native type, but an array has {}", name,
        last_array_->describe_elements()));
  }
  for (int i = 0; i < reduce_op_count; ++i) {
    const auto op = static_cast<ReduceOp>(i);
    if ((selects_location ? name.substr(0, name.find('_')) : name) != name_of(op)) continue;
    const bool is_linear =
        op == ReduceOp::sum || op == ReduceOp::average || op == ReduceOp::premultiplied_sum;
    if (type.is_complex && !is_linear)
      argument.throw_invalid_argument(
          std::format("is '{}', which is not defined for complex numbers", name));
    if (factor != 1 && op != ReduceOp::premultiplied_sum)
      argument.throw_invalid_argument(
          std::format("is '{}', but only 'premultiplied_sum' takes a factor", name));
    return {op, factor};
  }
  std::string names;
  for (int i = 0; i < reduce_op_count; ++i)
    names += std::format("{}, ", name_of(static_cast<ReduceOp>(i)));
  argument.throw_invalid_argument(
      std::format("is '{}', but must be one of {}min_location, max_location", name, names));
}

void PyCall::check_even_split(int rank_count) const {
  const std::size_t bytes = last_array_->get_buffer().bytes();
  const std::size_t count = bytes == 0 ? 0 : bytes / last_array_->get_element_type().element_bytes;
  if (count % static_cast<std::size_t>(rank_count) == 0) return;
  ArgumentInfo{operation_, "input", false}.throw_invalid_argument(std::format(
      "has {} elements, which cannot be split evenly among {} ranks", count, rank_count));
}

std::span<float> PyCall::acquire_residual(nb::handle object) {
  if (object.is_none()) return {};
  const ArgumentInfo argument{operation_, "residual", true};
  const Buffer buffer = acquire_array(object, argument);
  if (buffer.type != DataType::float32 ||
      reinterpret_cast<std::uintptr_t>(buffer.data) % alignof(float) != 0) {
    argument.throw_invalid_argument("must be an aligned array of float32");
  }
  return {static_cast<float*>(buffer.data), buffer.count};
}

nb::object PyCall::wrap_work(Work work) {
  if (options.async || work.source() >= 0)
    return nb::cast(PyWork(std::move(work), std::exchange(heap_arrays_, {})));
  // The result of any other blocking call has no state, so they share one object.
  static const nb::handle finished = nb::cast(PyWork()).release();
  return nb::borrow(finished);
}

}  // namespace unisono::python::arrays
