// Fast access to the attributes of torch's objects. Everything here requires the GIL.
#pragma once

#include <algorithm>
#include <array>
#include <format>

#include "interpreter.hpp"

namespace unisono::python::tensors {

template <std::size_t Size>
struct AttributeName {
  // NOLINTNEXTLINE(*-explicit-constructor): it is written as a string literal.
  constexpr AttributeName(const char (&literal)[Size]) { std::copy_n(literal, Size, text.data()); }

  std::array<char, Size> text{};
};

template <AttributeName Name>
nb::handle get_interned_name() {
  static const nb::handle name = PyUnicode_InternFromString(Name.text.data());
  return name;
}

template <AttributeName Name>
nb::object get_attribute(nb::handle object) {
  return nb::getattr(object, get_interned_name<Name>());
}

template <AttributeName Name, class... Arguments>
nb::object call_method(nb::handle object, Arguments&&... arguments) {
  return object.attr(get_interned_name<Name>())(std::forward<Arguments>(arguments)...);
}

inline bool is_true(const nb::object& value) { return value.ptr() == Py_True; }

inline nb::module_ import_torch() { return nb::module_::import_("torch"); }

template <class... Arguments>
[[noreturn]] void throw_argument_error(std::format_string<Arguments...> format,
                                       Arguments&&... arguments) {
  throw Error(ErrorKind::invalid_argument,
              std::format(format, std::forward<Arguments>(arguments)...));
}

}  // namespace unisono::python::tensors
