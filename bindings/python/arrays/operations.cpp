#include "arrays/operations.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "arrays/call.hpp"

namespace unisono::python::arrays {
namespace {

using nb::handle;
using Name = std::string_view;

struct Operands {
  Buffer source;
  Buffer result;
};

// Without an `output`, the call is in place.
Operands acquire_operands(PyCall& call, handle data, handle output) {
  if (!output.is_none())
    return {call.acquire_input(data, "data"), call.acquire_output(output, "output")};
  const Buffer buffer = call.acquire_output(data, "data");
  return {buffer, buffer};
}

nb::object all_reduce(PyGroup& self, handle data, Name op, handle output, double factor, bool async,
                      Seconds timeout) {
  PyCall call("all_reduce", async, timeout);
  const auto [source, result] = acquire_operands(call, data, output);
  const Reduction reduction = call.parse_reduction(op, factor);
  return call.run([&] { return self->all_reduce(source, result, reduction, call.options); });
}

template <bool IsExclusive>
nb::object scan(PyGroup& self, handle data, Name op, handle output, bool async, Seconds timeout) {
  PyCall call(IsExclusive ? "exclusive_scan" : "scan", async, timeout);
  const auto [source, result] = acquire_operands(call, data, output);
  const ReduceOp reduce_op = call.parse_reduction(op).op;
  return call.run([&] {
    return IsExclusive ? self->exclusive_scan(source, result, reduce_op, call.options)
                       : self->scan(source, result, reduce_op, call.options);
  });
}

nb::object quantized_all_reduce(PyGroup& self, handle data, Name op, handle residual, bool async,
                                Seconds timeout) {
  PyCall call("quantized_all_reduce", async, timeout);
  const Buffer buffer = call.acquire_output(data, "data");
  const ReduceOp reduce_op = call.parse_reduction(op).op;
  const Reduction reduction = quantized(reduce_op, call.acquire_residual(residual));
  return call.run([&] { return self->all_reduce(buffer, reduction, call.options); });
}

nb::object reduce(PyGroup& self, handle data, int root, Name op, handle output, double factor,
                  bool async, Seconds timeout) {
  PyCall call("reduce", async, timeout);
  const auto [source, result] = root == self->rank()
                                    ? acquire_operands(call, data, output)
                                    : Operands{call.acquire_input(data, "data"), {}};
  const Reduction reduction = call.parse_reduction(op, factor);
  return call.run([&] { return self->reduce(source, result, root, reduction, call.options); });
}

nb::object broadcast(PyGroup& self, handle data, int root, bool async, Seconds timeout) {
  PyCall call("broadcast", async, timeout);
  const Buffer buffer =
      root == self->rank() ? call.acquire_input(data, "data") : call.acquire_output(data, "data");
  return call.run([&] { return self->broadcast(buffer, root, call.options); });
}

nb::object all_gather(PyGroup& self, handle input, handle output, bool async, Seconds timeout) {
  PyCall call("all_gather", async, timeout);
  const Buffer source = call.acquire_input(input, "input");
  if (PyCall::is_list(output)) {
    const auto result = call.acquire_output_list(output, "output");
    return call.run([&] { return self->all_gather_v(source, result, call.options); });
  }
  const Buffer result = call.acquire_output(output, "output");
  return call.run([&] { return self->all_gather(source, result, call.options); });
}

nb::object gather(PyGroup& self, handle input, handle output, int root, bool async,
                  Seconds timeout) {
  PyCall call("gather", async, timeout);
  const Buffer source = call.acquire_input(input, "input");
  if (root == self->rank() && PyCall::is_list(output)) {
    const auto result = call.acquire_output_list(output, "output");
    return call.run([&] { return self->gather_v(source, result, root, call.options); });
  }
  const Buffer result = root == self->rank() ? call.acquire_output(output, "output") : Buffer();
  return call.run([&] { return self->gather(source, result, root, call.options); });
}

nb::object scatter(PyGroup& self, handle input, handle output, int root, bool async,
                   Seconds timeout) {
  PyCall call("scatter", async, timeout);
  const Buffer result = call.acquire_output(output, "output");
  if (root == self->rank() && PyCall::is_list(input)) {
    const auto source = call.acquire_input_list(input, "input");
    return call.run([&] { return self->scatter_v(source, result, root, call.options); });
  }
  const Buffer source = root == self->rank() ? call.acquire_input(input, "input") : Buffer();
  return call.run([&] { return self->scatter(source, result, root, call.options); });
}

nb::object reduce_scatter(PyGroup& self, handle input, handle output, Name op, double factor,
                          bool async, Seconds timeout) {
  PyCall call("reduce_scatter", async, timeout);
  const Buffer result = call.acquire_output(output, "output");
  const Reduction reduction = call.parse_reduction(op, factor);
  if (PyCall::is_list(input)) {
    const auto source = call.acquire_input_list(input, "input");
    return call.run(
        [&] { return self->reduce_scatter_v(source, result, reduction, call.options); });
  }
  const Buffer source = call.acquire_input(input, "input");
  return call.run([&] { return self->reduce_scatter(source, result, reduction, call.options); });
}

nb::object all_to_all(PyGroup& self, handle input, handle output, bool async, Seconds timeout) {
  PyCall call("all_to_all", async, timeout);
  if (PyCall::is_list(input) && PyCall::is_list(output)) {
    const auto source = call.acquire_input_list(input, "input");
    const auto result = call.acquire_output_list(output, "output");
    return call.run([&] { return self->all_to_all_v(source, result, call.options); });
  }
  const Buffer source = call.acquire_input(input, "input");
  call.check_even_split(self->size());
  const Buffer result = call.acquire_output(output, "output");
  return call.run([&] { return self->all_to_all(source, result, call.options); });
}

nb::object barrier(PyGroup& self, bool async, Seconds timeout) {
  PyCall call("barrier", async, timeout);
  return call.run([&] { return self->barrier(call.options); });
}

nb::object send(PyGroup& self, handle data, int destination, int tag, bool async, Seconds timeout) {
  PyCall call("send", async, timeout);
  const Buffer source = call.acquire_input(data, "data");
  return call.run([&] { return self->send(source, destination, tag, call.options); });
}

nb::object receive(PyGroup& self, handle data, Wildcard source, Wildcard tag, bool allow_shorter,
                   bool async, Seconds timeout) {
  PyCall call("receive", async, timeout);
  call.options.allows_shorter_message = allow_shorter;
  const Buffer result = call.acquire_output(data, "data");
  return call.run([&] {
    return self->receive(result, source.value_or(any_source), tag.value_or(any_tag), call.options);
  });
}

nb::object send_receive(PyGroup& self, handle input, int destination, handle output,
                        Wildcard source, int send_tag, Wildcard receive_tag, bool allow_shorter,
                        Seconds timeout) {
  PyCall call("send_receive", false, timeout);
  call.options.allows_shorter_message = allow_shorter;
  const Buffer sent = destination == no_rank ? Buffer() : call.acquire_input(input, "input");
  call.allow_other_type();
  const Buffer result = source == no_rank ? Buffer() : call.acquire_output(output, "output");
  return call.run([&] {
    return self->send_receive(sent, destination, result, source.value_or(any_source), send_tag,
                              receive_tag.value_or(any_tag), call.options);
  });
}

nb::object probe(PyGroup& self, Wildcard source, Wildcard tag, bool async, Seconds timeout) {
  PyCall call("probe", async, timeout);
  return call.run([&] {
    return self->probe(source.value_or(any_source), tag.value_or(any_tag), call.options);
  });
}

std::optional<PyWork> try_probe(PyGroup& self, Wildcard source, Wildcard tag) {
  auto work = [&] {
    const GilRelease gil_release;
    return self->try_probe(source.value_or(any_source), tag.value_or(any_tag));
  }();
  return work ? std::optional(PyWork(std::move(*work))) : std::nullopt;
}

}  // namespace

void bind_operations(nb::class_<PyGroup>& group) {
  const auto data = nb::arg("data").none();
  const auto input = nb::arg("input").none();
  const auto output = nb::arg("output").none();
  const auto optional_output = nb::arg("output") = nb::none();
  const auto root = nb::arg("root") = 0;
  const auto op = nb::arg("op") = "sum";
  const auto factor = nb::arg("factor") = 1.0;
  const auto tag = nb::arg("tag") = 0;
  const auto source = nb::arg("source") = nb::none();
  const auto probe_tag = nb::arg("tag") = nb::none();
  const auto allow_shorter = nb::arg("allow_shorter") = false;
  const nb::kw_only keyword_only;
  const auto bind = [&](const char* name, auto function, const auto&... parameters) {
    group.def(name, function, parameters..., nb::arg("async_op") = false,
              nb::arg("timeout") = nb::none());
  };
  bind("all_reduce", all_reduce, data, op, keyword_only, optional_output, factor);
  bind("quantized_all_reduce", quantized_all_reduce, data, op, keyword_only,
       nb::arg("residual") = nb::none());
  bind("reduce", reduce, data, root, op, keyword_only, optional_output, factor);
  bind("scan", scan<false>, data, op, keyword_only, optional_output);
  bind("exclusive_scan", scan<true>, data, op, keyword_only, optional_output);
  bind("broadcast", broadcast, data, root, keyword_only);
  bind("all_gather", all_gather, input, output, keyword_only);
  bind("gather", gather, input, output, root, keyword_only);
  bind("scatter", scatter, input, output, root, keyword_only);
  bind("reduce_scatter", reduce_scatter, input, output, op, keyword_only, factor);
  bind("all_to_all", all_to_all, input, output, keyword_only);
  bind("barrier", barrier, keyword_only);
  bind("send", send, data, nb::arg("destination"), tag, keyword_only);
  bind("receive", receive, data, source, nb::arg("tag").none() = 0, keyword_only, allow_shorter);
  bind("probe", probe, source, probe_tag, keyword_only);
  group.def("try_probe", try_probe, source, probe_tag);
  group.def("send_receive", send_receive, input, nb::arg("destination"), output, source,
            nb::arg("send_tag") = 0, nb::arg("receive_tag").none() = 0, keyword_only, allow_shorter,
            nb::arg("timeout") = nb::none());
}

}  // namespace unisono::python::arrays
