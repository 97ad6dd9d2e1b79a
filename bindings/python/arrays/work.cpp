#include "arrays/work.hpp"

#include <nanobind/stl/optional.h>

#include <format>

#include "deferred_release.hpp"

namespace unisono::python::arrays {
namespace {

std::chrono::milliseconds convert_wait_timeout(Seconds timeout) {
  return timeout ? convert_seconds(*timeout) : std::chrono::milliseconds::max();
}

/// The items of a Python sequence that are not None.
struct WorkList {
  WorkList(std::string_view operation, nb::handle sequence) : items(sequence) {
    indices.reserve(items.size());
    works.reserve(items.size());
    for (std::size_t index = 0; index < items.size(); ++index) {
      if (items[index].is_none()) continue;
      if (!nb::isinstance<PyWork>(items[index])) {
        ArgumentInfo{operation, "works", false, static_cast<int>(index)}.throw_invalid_argument(
            std::format("must be a Work or None, but its type is {}",
                        nb::inst_name(items[index]).c_str()));
      }
      indices.push_back(index);
      works.push_back(get_item(index).get());
    }
  }

  [[nodiscard]] PyWork& get_item(std::size_t index) const {
    return nb::cast<PyWork&>(items[index]);
  }

  nb::tuple items;
  std::vector<std::size_t> indices;
  std::vector<Work> works;
};

bool wait_for_all(nb::handle sequence, Seconds timeout) {
  const WorkList list("wait_all", sequence);
  const auto duration = convert_wait_timeout(timeout);
  if (const GilRelease gil_release; !wait_all_for(list.works, duration)) return false;
  for (const std::size_t index : list.indices) list.get_item(index).release_arrays();
  return true;
}

std::optional<std::size_t> wait_for_any(nb::handle sequence, Seconds timeout) {
  const WorkList list("wait_any", sequence);
  const auto duration = convert_wait_timeout(timeout);
  const auto found = [&] {
    const GilRelease gil_release;
    return wait_any_for(list.works, duration);
  }();
  if (!found) return std::nullopt;
  list.get_item(list.indices[*found]).release_arrays();
  return list.indices[*found];
}

// Returns a property that is None unless the Work is a completed receive or probe.
template <class Value>
auto make_message_property(Value (Work::*get_value)() const) {
  return [get_value](const PyWork& self) {
    return self.get().source() < 0 ? std::nullopt : std::optional((self.get().*get_value)());
  };
}

}  // namespace

PyWork::~PyWork() {
  if (arrays_.empty() || work_.done()) return;
  release_after(work_, std::make_shared<decltype(arrays_)>(std::move(arrays_)));
}

bool PyWork::wait(Seconds timeout) {
  const auto duration = convert_wait_timeout(timeout);
  if (const GilRelease gil_release; !work_.wait_for(duration)) return false;
  release_arrays();
  return true;
}

nb::object PyWork::get_result() {
  wait({});
  // Unpickling may release the GIL, so another thread may store its result first.
  if (const auto make_result = make_result_) {
    nb::object result = make_result();
    if (std::exchange(make_result_, nullptr)) result_ = std::move(result);
  }
  return result_.is_valid() ? result_ : nb::none();
}

void bind_work(nb::module_& module) {
  const auto timeout = nb::arg("timeout") = nb::none();
  nb::class_<PyWork>(module, "Work")
      .def("done", [](const PyWork& self) { return self.get().done(); })
      .def("wait", &PyWork::wait, timeout)
      .def("result", &PyWork::get_result)
      .def_prop_ro("source", make_message_property(&Work::source))
      .def_prop_ro("tag", make_message_property(&Work::tag))
      .def_prop_ro("message_bytes", make_message_property(&Work::message_bytes));
  module.def("wait_all", wait_for_all, nb::arg("works"), timeout)
      .def("wait_any", wait_for_any, nb::arg("works"), timeout);
}

}  // namespace unisono::python::arrays
