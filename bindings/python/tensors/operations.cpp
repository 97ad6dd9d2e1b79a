// Each function takes a group, followed by the arguments of the c10d::Backend method that it
// implements. It checks all of its tensors before it starts an operation.
#include "tensors/operations.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "staging/buckets.hpp"
#include "tensors/attributes.hpp"
#include "tensors/call.hpp"

namespace unisono::python::tensors {
namespace {

using nb::handle;
using Tensors = std::vector<Tensor>;
using SplitSizes = std::vector<std::int64_t>;

nb::object get_only_item(handle list) {
  if (const std::size_t count = nb::len(list); count != 1) {
    throw_argument_error("expected one tensor, or one list of them, for this rank, but got {}",
                         count);
  }
  return list[0];
}

Tensor get_only_tensor(handle list) { return Tensor(get_only_item(list)); }

Tensors get_tensors(handle list) {
  Tensors tensors;
  tensors.reserve(nb::len(list));
  for (const handle item : list) tensors.emplace_back(item);
  return tensors;
}

int get_root(handle options) {
  const auto rank = nb::cast<std::int64_t>(get_attribute<"rootRank">(options));
  if (!std::in_range<int>(rank)) throw_argument_error("invalid root rank {}", rank);
  return static_cast<int>(rank);
}

// Splits a tensor's buffer along its first dimension. Without `sizes`, the blocks are equal.
template <class Void>
std::vector<BasicBuffer<Void>> split_rows(const Buffer& buffer, const Tensor& tensor,
                                          SplitSizes sizes, int rank_count) {
  const auto shape = nb::cast<SplitSizes>(get_attribute<"shape">(tensor.object));
  const std::int64_t row_count = shape.empty() ? 1 : shape[0];
  if (sizes.empty()) {
    if (row_count % rank_count != 0) {
      throw_argument_error("all_to_all: {} rows cannot be split evenly among {} ranks", row_count,
                           rank_count);
    }
    sizes.assign(static_cast<std::size_t>(rank_count), row_count / rank_count);
  }
  const std::size_t row_size =
      row_count == 0 ? 0 : buffer.count / static_cast<std::size_t>(row_count);
  auto* next = static_cast<std::byte*>(buffer.data);
  std::int64_t remaining_rows = row_count;
  std::vector<BasicBuffer<Void>> blocks;
  blocks.reserve(sizes.size());
  for (const std::int64_t size : sizes) {
    if (size < 0 || size > remaining_rows) break;
    remaining_rows -= size;
    next +=
        blocks.emplace_back(next, row_size * static_cast<std::size_t>(size), buffer.type).bytes();
  }
  if (remaining_rows != 0 || blocks.size() != sizes.size()) {
    throw_argument_error("all_to_all: the split sizes {} do not add up to the tensor's {} rows",
                         nb::repr(nb::cast(sizes)).c_str(), row_count);
  }
  return blocks;
}

// The buffers of one operation of a coalesced call.
struct FusedOperation {
  [[nodiscard]] CallOptions apply_layout(CallOptions options) const {
    options.layout = layout;
    return options;
  }

  Buffer whole;
  Buffer block;
  std::uint64_t layout;
};

void check_block_sizes(const Tensors& wholes, const Tensors& blocks, std::size_t block_count) {
  if (wholes.size() != blocks.size()) {
    throw_argument_error("a coalesced call needs as many outputs as inputs, but got {} and {}",
                         wholes.size(), blocks.size());
  }
  for (std::size_t i = 0; i < wholes.size(); ++i) {
    const std::size_t whole_size = wholes[i].bytes / wholes[i].type->element_bytes;
    const std::size_t block_size = blocks[i].bytes / blocks[i].type->element_bytes;
    if (whole_size != block_count * block_size) {
      throw_argument_error("tensor {} of a coalesced call has {} elements, but must have {} x {}",
                           i, whole_size, block_count, block_size);
    }
  }
}

// Each of `wholes` consists of one block per rank, of the size of its counterpart in `blocks`.
// For an operation in place, `blocks` is null.
std::vector<FusedOperation> fuse_tensors(PyGroup& group, TensorCall& call, const Tensors& wholes,
                                         Access whole_access, const Tensors* blocks) {
  const int block_count = blocks != nullptr ? group->size() : 1;
  if (blocks != nullptr) check_block_sizes(wholes, *blocks, static_cast<std::size_t>(block_count));
  std::vector<BucketItem> items;
  items.reserve(wholes.size());
  for (const Tensor& tensor : wholes) items.push_back({tensor.bytes, tensor.type});
  std::vector<FusedOperation> operations;
  for (const Bucket& bucket : assign_buckets(items, group->transport())) {
    TensorStaging& staging = call.add_operation();
    const auto add = [&](const Tensors& tensors, int count, Access access) {
      return staging.add_fused(std::span(tensors).subspan(bucket.first, bucket.count), count,
                               access);
    };
    FusedOperation& operation = operations.emplace_back(Buffer(), Buffer(), bucket.get_layout());
    operation.whole = add(wholes, block_count, whole_access);
    if (blocks != nullptr)
      operation.block = add(*blocks, 1, is_read(whole_access) ? Access::write : Access::read);
  }
  return operations;
}

nb::object broadcast(PyGroup& group, handle tensors, handle options) {
  TensorCall call(group, options);
  const int root = get_root(options);
  const Buffer data = call.add_operation().add_tensor(
      get_only_tensor(tensors), root == group->rank() ? Access::read : Access::write);
  return call.run(tensors, [&](std::size_t, const CallOptions& settings) {
    return group->broadcast(data, root, settings);
  });
}

nb::object run_all_reduce(PyGroup& group, TensorCall& call, TensorStaging& staging, handle tensors,
                          const Reduction& reduction) {
  const Buffer data = staging.add_tensor(get_only_tensor(tensors), Access::read_write);
  return call.run(tensors, [&](std::size_t, const CallOptions& settings) {
    return group->all_reduce(data, reduction, settings);
  });
}

nb::object all_reduce(PyGroup& group, handle tensors, handle options) {
  TensorCall call(group, options);
  const Reduction reduction = call.parse_reduction(options);
  return run_all_reduce(group, call, call.add_operation(), tensors, reduction);
}

// `residual` is None, or a contiguous float32 tensor on the CPU.
nb::object all_reduce_quantized(PyGroup& group, handle tensors, handle residual, handle options) {
  TensorCall call(group, options);
  Reduction reduction = quantized(call.parse_reduction(options).op);
  TensorStaging& staging = call.add_operation();
  if (!residual.is_none()) {
    const Tensor tensor(residual);
    staging.add_reference(residual);
    reduction.residual = {reinterpret_cast<float*>(tensor.data), tensor.bytes / sizeof(float)};
  }
  return run_all_reduce(group, call, staging, tensors, reduction);
}

nb::object all_reduce_coalesced(PyGroup& group, handle tensors, handle options) {
  TensorCall call(group, options);
  const Reduction reduction = call.parse_reduction(options);
  const auto fused = fuse_tensors(group, call, get_tensors(tensors), Access::read_write, nullptr);
  return call.run(tensors, [&](std::size_t i, const CallOptions& settings) {
    return group->all_reduce(fused[i].whole, reduction, fused[i].apply_layout(settings));
  });
}

nb::object reduce(PyGroup& group, handle tensors, handle options) {
  TensorCall call(group, options);
  const int root = get_root(options);
  const Reduction reduction = call.parse_reduction(options);
  const Buffer data = call.add_operation().add_tensor(
      get_only_tensor(tensors), root == group->rank() ? Access::read_write : Access::read);
  return call.run(tensors, [&](std::size_t, const CallOptions& settings) {
    return group->reduce(data, data, root, reduction, settings);
  });
}

nb::object all_gather(PyGroup& group, handle outputs, handle inputs, handle options) {
  TensorCall call(group, options);
  TensorStaging& staging = call.add_operation();
  const Buffer source = staging.add_tensor(get_only_tensor(inputs), Access::read);
  const auto blocks = staging.add_outputs(get_tensors(get_only_item(outputs)));
  return call.run(outputs, [&](std::size_t, const CallOptions& settings) {
    return group->all_gather_v(source, blocks, settings);
  });
}

nb::object all_gather_single(PyGroup& group, handle output, handle input, handle options) {
  TensorCall call(group, options);
  TensorStaging& staging = call.add_operation();
  const Buffer source = staging.add_tensor(Tensor(input), Access::read);
  const Buffer result = staging.add_tensor(Tensor(output), Access::write);
  return call.run(output, [&](std::size_t, const CallOptions& settings) {
    return group->all_gather(source, result, settings);
  });
}

// `outputs` has one list for each rank, which matches `inputs`.
nb::object all_gather_coalesced(PyGroup& group, handle outputs, handle inputs, handle options) {
  TensorCall call(group, options);
  const Tensors sources = get_tensors(inputs);
  if (std::cmp_not_equal(nb::len(outputs), group->size())) {
    throw_argument_error("all_gather: expected one output list for each of {} ranks, but got {}",
                         group->size(), nb::len(outputs));
  }
  std::vector<Tensors> results_by_input(sources.size());
  for (int rank = 0; rank < group->size(); ++rank) {
    const Tensors results = get_tensors(nb::object(outputs[rank]));
    if (rank == group->rank() || results.size() != sources.size())
      check_block_sizes(results, sources, 1);
    for (std::size_t i = 0; i < results.size(); ++i) results_by_input[i].push_back(results[i]);
  }
  std::vector<std::pair<Buffer, std::vector<Buffer>>> operations;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    TensorStaging& staging = call.add_operation();
    const Buffer source = staging.add_tensor(sources[i], Access::read);
    operations.emplace_back(source, staging.add_outputs(results_by_input[i]));
  }
  return call.run(outputs, [&](std::size_t i, const CallOptions& settings) {
    return group->all_gather_v(operations[i].first, operations[i].second, settings);
  });
}

nb::object all_gather_single_coalesced(PyGroup& group, handle outputs, handle inputs,
                                       handle options) {
  TensorCall call(group, options);
  const Tensors blocks = get_tensors(inputs);
  const auto fused = fuse_tensors(group, call, get_tensors(outputs), Access::write, &blocks);
  return call.run(outputs, [&](std::size_t i, const CallOptions& settings) {
    return group->all_gather(fused[i].block, fused[i].whole, fused[i].apply_layout(settings));
  });
}

nb::object gather(PyGroup& group, handle outputs, handle inputs, handle options) {
  TensorCall call(group, options);
  const int root = get_root(options);
  const bool is_root = root == group->rank();
  TensorStaging& staging = call.add_operation();
  const Buffer source = staging.add_tensor(get_only_tensor(inputs), Access::read);
  const auto blocks =
      staging.add_outputs(is_root ? get_tensors(get_only_item(outputs)) : Tensors());
  return call.run(is_root ? outputs : handle(), [&](std::size_t, const CallOptions& settings) {
    return group->gather_v(source, blocks, root, settings);
  });
}

nb::object gather_single(PyGroup& group, handle output, handle input, handle options) {
  TensorCall call(group, options);
  const int root = get_root(options);
  const bool is_root = root == group->rank();
  TensorStaging& staging = call.add_operation();
  const Buffer source = staging.add_tensor(Tensor(input), Access::read);
  const Buffer result = is_root ? staging.add_tensor(Tensor(output), Access::write) : Buffer();
  return call.run(is_root ? output : handle(), [&](std::size_t, const CallOptions& settings) {
    return group->gather(source, result, root, settings);
  });
}

nb::object scatter(PyGroup& group, handle outputs, handle inputs, handle options) {
  TensorCall call(group, options);
  const int root = get_root(options);
  TensorStaging& staging = call.add_operation();
  const auto blocks =
      staging.add_inputs(root == group->rank() ? get_tensors(get_only_item(inputs)) : Tensors());
  const Buffer result = staging.add_tensor(get_only_tensor(outputs), Access::write);
  return call.run(outputs, [&](std::size_t, const CallOptions& settings) {
    return group->scatter_v(blocks, result, root, settings);
  });
}

nb::object reduce_scatter(PyGroup& group, handle outputs, handle inputs, handle options) {
  TensorCall call(group, options);
  const Reduction reduction = call.parse_reduction(options);
  TensorStaging& staging = call.add_operation();
  const auto blocks = staging.add_inputs(get_tensors(get_only_item(inputs)));
  const Buffer result = staging.add_tensor(get_only_tensor(outputs), Access::write);
  return call.run(outputs, [&](std::size_t, const CallOptions& settings) {
    return group->reduce_scatter_v(blocks, result, reduction, settings);
  });
}

nb::object reduce_scatter_single(PyGroup& group, handle output, handle input, handle options) {
  TensorCall call(group, options);
  const Reduction reduction = call.parse_reduction(options);
  TensorStaging& staging = call.add_operation();
  const Buffer source = staging.add_tensor(Tensor(input), Access::read);
  const Buffer result = staging.add_tensor(Tensor(output), Access::write);
  return call.run(output, [&](std::size_t, const CallOptions& settings) {
    return group->reduce_scatter(source, result, reduction, settings);
  });
}

nb::object reduce_scatter_single_coalesced(PyGroup& group, handle outputs, handle inputs,
                                           handle options) {
  TensorCall call(group, options);
  const Reduction reduction = call.parse_reduction(options);
  const Tensors blocks = get_tensors(outputs);
  const auto fused = fuse_tensors(group, call, get_tensors(inputs), Access::read, &blocks);
  return call.run(outputs, [&](std::size_t i, const CallOptions& settings) {
    return group->reduce_scatter(fused[i].whole, fused[i].block, reduction,
                                 fused[i].apply_layout(settings));
  });
}

nb::object all_to_all(PyGroup& group, handle outputs, handle inputs, handle options) {
  TensorCall call(group, options);
  TensorStaging& staging = call.add_operation();
  const auto sources = staging.add_inputs(get_tensors(inputs));
  const auto results = staging.add_outputs(get_tensors(outputs));
  return call.run(outputs, [&](std::size_t, const CallOptions& settings) {
    return group->all_to_all_v(sources, results, settings);
  });
}

nb::object all_to_all_single(PyGroup& group, handle output, handle input, SplitSizes output_sizes,
                             SplitSizes input_sizes, handle options) {
  TensorCall call(group, options);
  TensorStaging& staging = call.add_operation();
  const Tensor input_tensor(input);
  const Tensor output_tensor(output);
  const Buffer source = staging.add_tensor(input_tensor, Access::read);
  const Buffer result = staging.add_tensor(output_tensor, Access::write);
  if (input_sizes.empty() && output_sizes.empty()) {
    return call.run(output, [&](std::size_t, const CallOptions& settings) {
      return group->all_to_all(source, result, settings);
    });
  }
  const auto sources =
      split_rows<const void>(source, input_tensor, std::move(input_sizes), group->size());
  const auto results =
      split_rows<void>(result, output_tensor, std::move(output_sizes), group->size());
  return call.run(output, [&](std::size_t, const CallOptions& settings) {
    return group->all_to_all_v(sources, results, settings);
  });
}

nb::object barrier(PyGroup& group, handle options) {
  TensorCall call(group, options);
  call.add_operation();
  return call.run(
      handle(), [&](std::size_t, const CallOptions& settings) { return group->barrier(settings); });
}

nb::object send(PyGroup& group, handle tensors, int destination, int tag) {
  TensorCall call(group);
  const Buffer data = call.add_operation().add_tensor(get_only_tensor(tensors), Access::read);
  return call.run(tensors, [&](std::size_t, const CallOptions& settings) {
    return group->send(data, destination, tag, settings);
  });
}

// The size of the first part of a sliced message. See torch/_devices/message_slices.py.
constexpr std::size_t first_part_bytes = (std::size_t{8} << 20) + 32;

// The buffer is read too, so that a copy of it keeps the elements after a shorter message. If the
// message may be sliced, the call is left to Python, as one on a device tensor is.
template <bool expects_slices>
nb::object receive(PyGroup& group, handle tensors, std::optional<int> source, int tag) {
  if (source == any_source) throw_argument_error("receive: invalid source rank {}", *source);
  TensorCall call(group);
  TensorStaging& staging = call.add_operation();
  const Tensor tensor = get_only_tensor(tensors);
  if (expects_slices && tensor.bytes >= first_part_bytes) staging.defer_host_tensors();
  const Buffer data = staging.add_tensor(tensor, Access::read_write);
  return call.run(tensors, [&](std::size_t, const CallOptions& settings) {
    return group->receive(data, source.value_or(any_source), tag, settings);
  });
}

}  // namespace

void bind_operations(nb::module_& module) {
  nb::class_<TensorWork>(module, "TensorWork")
      .def("is_completed", &TensorWork::is_completed)
      .def("has_succeeded",
           [](const TensorWork& self) {
             return self.last_operation.done() && !self.last_operation.error();
           })
      .def("wait", &TensorWork::wait, nb::arg("timeout") = nb::none())
      .def("add_callback", &TensorWork::add_callback)
      .def_rw("outputs", &TensorWork::outputs)
      .def_prop_ro("message_bytes",
                   [](const TensorWork& self) { return self.last_operation.message_bytes(); })
      .def_prop_ro("group",
                   [](const TensorWork& self) { return self.group ? self.group : nb::none(); })
      .def_prop_ro("sequence", [](const TensorWork& self) { return self.position.sequence; })
      .def_prop_ro("source", [](const TensorWork& self) { return self.last_operation.source(); });

  const auto argument = nb::arg();
  module.def("get_collective_count", [](const PyGroup& group) { return group.collective_count; })
      .def("lift_fences", lift_fences)
      .def("broadcast", broadcast)
      .def("all_reduce", all_reduce)
      .def("all_reduce_quantized", all_reduce_quantized, argument, argument, nb::arg().none(),
           argument)
      .def("all_reduce_coalesced", all_reduce_coalesced)
      .def("reduce", reduce)
      .def("all_gather", all_gather)
      .def("all_gather_single", all_gather_single)
      .def("all_gather_coalesced", all_gather_coalesced)
      .def("all_gather_single_coalesced", all_gather_single_coalesced)
      .def("gather", gather)
      .def("gather_single", gather_single)
      .def("scatter", scatter)
      .def("reduce_scatter", reduce_scatter)
      .def("reduce_scatter_single", reduce_scatter_single)
      .def("reduce_scatter_single_coalesced", reduce_scatter_single_coalesced)
      .def("all_to_all", all_to_all)
      .def("all_to_all_single", all_to_all_single)
      .def("barrier", barrier)
      .def("send", send)
      .def("receive", receive<true>, argument, argument, nb::arg().none(), argument)
      .def("receive_part", receive<false>, argument, argument, nb::arg().none(), argument);
  module.attr("FIRST_PART_BYTES") = first_part_bytes;
}

}  // namespace unisono::python::tensors
