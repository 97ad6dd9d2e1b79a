// The Python module unisono._core. python/unisono/_core.pyi describes it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arrays/operations.hpp"
#include "arrays/work.hpp"
#include "objects/operations.hpp"
#include "store.hpp"
#include "tensors/device_support.hpp"
#include "tensors/operations.hpp"
#include "unisono/cpu.hpp"
#include "unisono/rendezvous.hpp"

namespace unisono::python {
namespace {

using Ranks = std::vector<int>;

void bind_membership(nb::class_<PyGroup>& group) {
  const auto timeout = nb::arg("timeout") = nb::none();
  group
      .def(
          "__init__",
          [](PyGroup* self, const std::string& url, std::optional<int> rank,
             std::optional<int> size, Seconds seconds) {
            new (self) PyGroup([&] {
              const Options options = make_options(seconds);
              const auto rendezvous = Rendezvous::join({url, rank, size}, options);
              return Group(*rendezvous.store, rendezvous.rank, rendezvous.size, options);
            });
          },
          nb::arg("url") = "env://", nb::kw_only(), nb::arg("rank") = nb::none(),
          nb::arg("size") = nb::none(), timeout)
      .def_static(
          "from_store",
          [](const PyStore& store, int rank, int size, Seconds seconds) {
            return PyGroup([&] { return Group(*store.store, rank, size, make_options(seconds)); });
          },
          nb::arg("store"), nb::arg("rank"), nb::arg("size"), nb::kw_only(), timeout)
      .def_static("_from_torch_store",
                  [](nb::handle store, int rank, int size, double seconds) {
                    return PyGroup([&] {
                      TorchStoreAdapter adapter(store);
                      return Group(adapter, rank, size, make_options(seconds));
                    });
                  })
      .def(
          "subgroup",
          [](PyGroup& self, const Ranks& ranks, std::string_view name) {
            return PyGroup([&] { return self->subgroup(ranks, name); });
          },
          nb::arg("ranks"), nb::arg("name") = "")
      .def(
          "split",
          [](PyGroup& self, std::optional<int> color, int key) -> std::optional<PyGroup> {
            auto part = [&] {
              const GilRelease gil_release;
              return self->split(color, key);
            }();
            if (!part) return std::nullopt;
            return PyGroup([&] { return std::move(*part); });
          },
          nb::arg("color").none(), nb::arg("key") = 0)
      .def(
          "abort", [](PyGroup& self) { self->abort(); }, NoGil())
      .def("close", [](PyGroup& self) { self.close(false); })
      .def("__enter__", [](nb::object self) { return self; })
      .def("__exit__", [](PyGroup& self, const nb::args& exception_info) {
        self.close(!exception_info.empty() && !exception_info[0].is_none());
      });
}

VoteOptions make_vote_options(Ranks excluded, Seconds timeout, bool allow_minority) {
  return {std::move(excluded), timeout ? std::optional(convert_seconds(*timeout)) : std::nullopt,
          allow_minority};
}

void bind_recovery(nb::class_<PyGroup>& group) {
  const auto without = nb::arg("without") = nb::tuple();
  const auto timeout = nb::arg("timeout") = nb::none();
  const auto minority_argument = nb::arg("allow_minority") = false;
  group
      .def(
          "agree",
          [](PyGroup& self, bool ok, const Ranks& excluded, Seconds seconds, bool allow_minority) {
            return self->agree(ok, make_vote_options(excluded, seconds, allow_minority));
          },
          nb::arg("ok"), nb::kw_only(), without, timeout, minority_argument, NoGil())
      .def(
          "shrink",
          [](PyGroup& self, const Ranks& excluded, Seconds seconds, bool allow_minority) {
            const auto options = make_vote_options(excluded, seconds, allow_minority);
            return PyGroup([&] { return self->shrink(options); });
          },
          nb::kw_only(), without, timeout, minority_argument)
      .def(
          "grow",
          [](PyGroup& self, const PyStore& store, std::optional<int> newcomers) {
            return PyGroup([&] { return self->grow(*store.store, newcomers); });
          },
          nb::arg("store"), nb::arg("newcomers") = nb::none())
      .def_static(
          "join",
          [](const PyStore& store, Seconds seconds) {
            return PyGroup([&] { return Group::join(*store.store, make_options(seconds)); });
          },
          nb::arg("store"), nb::kw_only(), timeout)
      .def_prop_ro("parent_ranks", [](PyGroup& self) { return self->parent_ranks(); });
}

void bind_properties(nb::class_<PyGroup>& group) {
  group.def_prop_ro("rank", [](PyGroup& self) { return self->rank(); })
      .def_prop_ro("size", [](PyGroup& self) { return self->size(); })
      .def_prop_ro("transport", [](PyGroup& self) { return self->transport(); })
      .def_prop_ro("error",
                   [](PyGroup& self) {
                     const auto error = self->error();
                     return error ? convert_to_python(*error) : nb::none();
                   })
      .def(
          "route", [](PyGroup& self, int rank) { return self->route(rank); }, nb::arg("rank"),
          NoGil())
      .def(
          "allocate",
          [](PyGroup& self, std::size_t size) {
            return make_memory_view(self->allocate(size), size);
          },
          nb::arg("size"))
      .def(
          "set_timeout",
          [](PyGroup& self, double seconds) { self->set_timeout(convert_seconds(seconds)); },
          nb::arg("seconds"))
      .def("__repr__", [](PyGroup& self) {
        return nb::str("<unisono.Group: rank {} of {}>").format(self->rank(), self->size());
      });
}

void bind_module(nb::module_& module) {
  nb::set_leak_warnings(false);  // Objects that are still alive at exit are expected.
  attach_to_interpreter();
  bind_stores(module);
  arrays::bind_work(module);
  nb::class_<PyGroup> group(module, "Group");
  bind_membership(group);
  bind_recovery(group);
  bind_properties(group);
  arrays::bind_operations(group);
  objects::bind_collectives(group);
  objects::bind_messages(group);
  tensors::bind_operations(module);
  tensors::bind_device_support(module);
  module.attr("NO_RANK") = no_rank;
  module.def("get_usable_core_count", &get_usable_core_count);
  module.def("close_all", &PyGroup::close_all);
}

}  // namespace
}  // namespace unisono::python

NB_MODULE(_core, module) { unisono::python::bind_module(module); }  // NOLINT
