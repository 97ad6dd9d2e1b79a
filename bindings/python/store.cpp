#include "store.hpp"

#include <nanobind/stl/chrono.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <thread>

#include "unisono/rendezvous.hpp"

namespace unisono::python {
namespace {

using std::chrono::milliseconds;
using std::chrono::steady_clock;

std::string_view view_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// Runs `request` without the GIL, and converts its optional result.
template <class Request>
nb::object request_bytes(Request request) {
  const std::optional<std::string> value = [&] {
    const GilRelease gil_release;
    return request();
  }();
  return value ? nb::object(nb::bytes(value->data(), value->size())) : nb::none();
}

// Repeats `request(interval)` until its result is true or `seconds` have passed, and checks for
// signals in between.
template <class Request>
auto wait_interruptibly(const KeyValueStore& store, double seconds, Request request) {
  const auto start = steady_clock::now();
  const milliseconds timeout = convert_seconds(seconds);
  const milliseconds interval(store.is_interruptible() ? 10'000 : 50);
  while (true) {
    const auto remaining = timeout - std::chrono::floor<milliseconds>(steady_clock::now() - start);
    auto result = request(std::clamp(remaining, milliseconds(0), interval));
    if (result || remaining <= interval) return result;
    check_signals();
  }
}

std::string get_marker_key(std::string_view key) { return std::string(key) + "/exists"; }

// A Python subclass of torch's Store inherits a check() that raises pybind11's error.
bool is_missing_method(const nb::python_error& error) {
  return error.matches(PyExc_NotImplementedError) || error.matches(PyExc_AttributeError) ||
         std::string_view(nb::str(error.value()).c_str()).contains("pure virtual function");
}

PyStore connect_store(const std::string& host, std::uint16_t port, const std::string& secret,
                      Seconds timeout) {
  return {nullptr,
          KeyValueStore::connect(host, port, secret, make_options(timeout).timeout, check_signals)};
}

PyStore serve_store(const std::string& host, std::uint16_t port, const std::string& secret) {
  auto server = std::make_shared<StoreServer>(host, port, secret);
  const std::string connect_host = host == "0.0.0.0" || host == "::" ? "127.0.0.1" : host;
  return {server, connect_store(connect_host, server->port(), secret, std::nullopt).store};
}

void bind_constructors(nb::class_<PyStore>& store) {
  store.def_static("in_memory", [] { return PyStore{nullptr, KeyValueStore::in_memory()}; })
      .def_static(
          "in_file",
          [](const std::filesystem::path& path) {
            return PyStore{nullptr, KeyValueStore::in_file(path)};
          },
          nb::arg("path"), NoGil())
      .def_static("serve", serve_store, nb::arg("host"), nb::arg("port"), nb::arg("secret"),
                  NoGil())
      .def_static("connect", connect_store, nb::arg("host"), nb::arg("port"), nb::arg("secret"),
                  nb::kw_only(), nb::arg("timeout") = nb::none(), NoGil())
      .def_prop_ro("port", [](const PyStore& self) {
        return self.server ? std::optional(self.server->port()) : std::nullopt;
      });
}

// These serve unisono.torch.Store.
void bind_requests(nb::class_<PyStore>& store) {
  using Key = std::string_view;
  using Value = const nb::bytes&;
  store
      .def("_set",
           [](PyStore& self, Key key, Value value) {
             const auto bytes = view_bytes(value);
             const GilRelease gil_release;
             self.store->set(key, bytes);
           })
      .def("_append",
           [](PyStore& self, Key key, Value value) {
             const auto bytes = view_bytes(value);
             const GilRelease gil_release;
             self.store->append(key, bytes);
           })
      .def("_get",
           [](PyStore& self, Key key, double seconds) {
             return request_bytes([&] {
               return wait_interruptibly(*self.store, seconds, [&](milliseconds timeout) {
                 return self.store->get(key, timeout);
               });
             });
           })
      .def(
          "_wait_for_key",
          [](PyStore& self, Key key, double seconds) {
            return wait_interruptibly(*self.store, seconds, [&](milliseconds timeout) {
              return self.store->wait_for_key(key, timeout);
            });
          },
          NoGil())
      .def(
          "_list_keys", [](PyStore& self) { return self.store->list_keys(); }, NoGil())
      .def("_compare_set",
           [](PyStore& self, Key key, Value expected, Value desired) {
             return request_bytes(
                 [&, old_bytes = view_bytes(expected), new_bytes = view_bytes(desired)] {
                   return self.store->compare_set(key, old_bytes, new_bytes);
                 });
           })
      .def(
          "_add",
          [](PyStore& self, Key key, std::int64_t amount) { return self.store->add(key, amount); },
          NoGil())
      .def(
          "_erase", [](PyStore& self, Key key) { return self.store->erase(key); }, NoGil())
      .def("_get_key_count", [](PyStore& self) { return self.store->key_count(); }, NoGil());
}

void bind_queues(nb::class_<PyStore>& store) {
  using Key = std::string_view;
  store
      .def("_push_to_queue",
           [](PyStore& self, Key key, const nb::bytes& value) {
             const auto bytes = view_bytes(value);
             const GilRelease gil_release;
             self.store->push_to_queue(key, bytes);
           })
      .def("_pop_from_queue",
           [](PyStore& self, Key key, double seconds) {
             return request_bytes([&] {
               return wait_interruptibly(*self.store, seconds, [&](milliseconds timeout) {
                 return self.store->pop_from_queue(key, timeout);
               });
             });
           })
      .def(
          "_get_queue_size", [](PyStore& self, Key key) { return self.store->get_queue_size(key); },
          NoGil());
}

void bind_rendezvous(nb::module_& module) {
  nb::class_<Rendezvous>(module, "Rendezvous")
      .def_static(
          "join",
          [](const std::string& url, std::optional<int> rank, std::optional<int> size,
             double seconds, const std::string& metadata, bool replaces_torch) {
            register_exit_handlers();
            const GilRelease gil_release;
            return Rendezvous::join({url, rank, size, metadata, replaces_torch},
                                    make_options(seconds));
          },
          nb::arg("url"), nb::arg("rank").none(), nb::arg("size").none(), nb::arg("timeout"),
          nb::arg("metadata"), nb::arg("replaces_torch"))
      .def_static("serve_torch_clients", &Rendezvous::serve_torch_clients, NoGil())
      .def_ro("rank", &Rendezvous::rank)
      .def_ro("size", &Rendezvous::size)
      .def_ro("local_rank", &Rendezvous::local_rank)
      .def_ro("local_size", &Rendezvous::local_size)
      .def_ro("launcher", &Rendezvous::launcher)
      .def_ro("reason", &Rendezvous::reason)
      .def_ro("place", &Rendezvous::place)
      .def_ro("notes", &Rendezvous::notes)
      .def_prop_ro("store",
                   [](const Rendezvous& self) {
                     return self.store ? std::optional(PyStore{nullptr, self.store}) : std::nullopt;
                   })
      .def_ro("torch_store_url", &Rendezvous::torch_store_url)
      .def_ro("is_torch_store_trusted", &Rendezvous::is_torch_store_trusted);
  module.def(
      "linger", [](milliseconds timeout) { Rendezvous::linger(timeout, check_signals); }, NoGil());
}

}  // namespace

void TorchStoreAdapter::set(std::string_view key, std::string_view value) {
  const nb::gil_scoped_acquire gil;
  store_.attr("set")(key, nb::bytes(value.data(), value.size()));
  add(get_marker_key(key), 1);  // For ranks whose store has no check().
}

bool TorchStoreAdapter::is_trusted() const {
  const nb::gil_scoped_acquire gil;
  return !nb::hasattr(store_, "unisono_is_untrusted");
}

bool TorchStoreAdapter::contains_key(std::string_view key) {
  if (has_check_) {
    try {
      nb::list keys;
      keys.append(key);
      return static_cast<bool>(nb::bool_(store_.attr("check")(keys)));
    } catch (const nb::python_error& error) {
      if (!is_missing_method(error)) throw;
      has_check_ = false;
    }
  }
  return add(get_marker_key(key), 0) != 0;
}

std::optional<std::string> TorchStoreAdapter::try_get(std::string_view key) {
  const nb::gil_scoped_acquire gil;
  if (!contains_key(key)) return std::nullopt;
  return std::string(view_bytes(nb::bytes(store_.attr("get")(key))));
}

std::optional<std::string> TorchStoreAdapter::get(std::string_view key, milliseconds timeout) {
  const auto deadline =
      steady_clock::now() + std::min<milliseconds>(timeout, std::chrono::days(36500));
  while (true) {
    auto value = try_get(key);
    const auto now = steady_clock::now();
    if (value) last_found_at_ = now;
    if (value || now >= deadline) return value;
    // The interval grows with the time since the last progress.
    const auto interval = std::chrono::microseconds(50) + (now - last_found_at_) / 16;
    std::this_thread::sleep_until(std::min({deadline, now + interval, now + milliseconds(50)}));
    check_signals();
  }
}

std::int64_t TorchStoreAdapter::add(std::string_view key, std::int64_t amount) {
  const nb::gil_scoped_acquire gil;
  return nb::cast<std::int64_t>(store_.attr("add")(key, amount));
}

void bind_stores(nb::module_& module) {
  nb::class_<PyStore> store(module, "Store");
  bind_constructors(store);
  bind_requests(store);
  bind_queues(store);
  bind_rendezvous(module);
}

}  // namespace unisono::python
