#include "tensors/device_support.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <thread>

#include "deferred_release.hpp"
#include "tensors/work.hpp"

namespace unisono::python::tensors {
namespace {

Position get_next_position(PyGroup& group, bool is_counted = true) {
  release_completed_resources();
  if (is_counted) ++group.collective_count;
  return {group.collective_count, get_current_fence(group.get())};
}

Work insert_fence(PyGroup& group, const Position& position,
                  std::optional<std::chrono::milliseconds> timeout = std::nullopt) {
  return group->fence(position.fence ? &position.fence->work : nullptr, timeout);
}

// The first fence completes after the earlier collectives. The second holds back the later ones.
TensorWork start_in_order(PyGroup& group, nb::callable action, double timeout_seconds,
                          bool is_counted) {
  TensorWork work;
  work.group = nb::find(group);
  work.position = get_next_position(group, is_counted);
  const auto timeout = convert_seconds(timeout_seconds);
  Work start;
  {
    const GilRelease gil_release;
    start = insert_fence(group, work.position, timeout);
    try {
      work.last_operation = insert_fence(group, work.position, timeout);
    } catch (...) {
      start.lift();
      throw;
    }
  }
  call_after(start, std::move(action),
             std::make_shared<Fence>(group.get(), work.last_operation, work.position));
  const GilRelease gil_release;
  start.lift();
  return work;
}

void wait_for_earlier_collectives(PyGroup& group) {
  const Position position = get_next_position(group);
  const GilRelease gil_release;
  const Work fence = insert_fence(group, position);
  fence.lift();
  fence.wait();
}

std::optional<nb::object> import_memory(PyGroup& group, int rank, std::uint64_t offset,
                                        std::size_t size) {
  std::shared_ptr<std::byte> memory;
  {
    const GilRelease gil_release;
    memory = group->import_memory(rank, offset, size);
  }
  return memory ? std::optional(make_memory_view(std::move(memory), size)) : std::nullopt;
}

}  // namespace

void bind_device_support(nb::module_& module) {
  module.def("start_in_order", start_in_order)
      .def("wait_for_earlier_collectives", wait_for_earlier_collectives)
      .def("create_alias", [](const PyGroup& group) { return group.create_alias(); })
      .def(
          "is_behind", [](PyGroup& group) { return group->is_behind(); }, NoGil())
      .def(
          "abort_with_cause",
          [](PyGroup& group, int kind, const std::string& message, int rank) {
            group->abort(Error(static_cast<ErrorKind>(kind), message, rank));
          },
          NoGil())
      .def("export_memory",
           [](PyGroup& group, std::uintptr_t address, std::size_t size) {
             // NOLINTNEXTLINE(performance-no-int-to-ptr)
             return group->export_memory({reinterpret_cast<const std::byte*>(address), size});
           })
      .def("import_memory", import_memory)
      .def("yield_thread", [] { std::this_thread::yield(); }, NoGil());
}

}  // namespace unisono::python::tensors
