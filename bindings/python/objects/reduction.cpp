#include "objects/reduction.hpp"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <format>

#include "arrays/array.hpp"
#include "objects/serialization.hpp"

namespace unisono::python::objects {
namespace {

using nb::handle;

template <bool IsMin>
bool is_better(handle candidate, handle current) {
  return IsMin ? candidate < current : candidate > current;
}

template <bool IsMin>
nb::object select_value(handle a, handle b) {
  return nb::borrow(is_better<IsMin>(b, a) ? b : a);
}

// The operands are pairs of a value and a location. Equal values select the lower location.
template <bool IsMin>
nb::object select_located(handle a, handle b) {
  if (nb::len(a) != 2 || nb::len(b) != 2)
    throw nb::value_error("a reduction with location needs pairs of a value and a location");
  const bool selects_second = is_better<IsMin>(b[0], a[0]) ||
                              (!is_better<IsMin>(a[0], b[0]) && is_better<true>(b[1], a[1]));
  return nb::tuple(selects_second ? b : a);
}

struct Operator {
  std::string_view name;
  nb::object (*apply)(handle, handle) = nullptr;
  std::optional<ReduceOp> native_op = std::nullopt;
};

nb::object add(handle a, handle b) { return a + b; }

// The first entry stands for every function.
constexpr auto operators = std::to_array<Operator>({
    {"a function"},
    {"sum", add, ReduceOp::sum},
    {"average", add, ReduceOp::average},
    {"product", [](handle a, handle b) { return a * b; }, ReduceOp::product},
    {"min", select_value<true>},
    {"max", select_value<false>},
    {"min_location", select_located<true>},
    {"max_location", select_located<false>},
    {"bit_and", [](handle a, handle b) { return a & b; }, ReduceOp::bit_and},
    {"bit_or", [](handle a, handle b) { return a | b; }, ReduceOp::bit_or},
    {"bit_xor", [](handle a, handle b) { return a ^ b; }, ReduceOp::bit_xor},
    {"logical_and", [](handle a, handle b) { return nb::borrow(nb::bool_(a) ? b : a); }},
    {"logical_or", [](handle a, handle b) { return nb::borrow(nb::bool_(a) ? a : b); }},
});

}  // namespace

ObjectReduction::ObjectReduction(std::string_view operation, handle op) {
  if (PyCallable_Check(op.ptr()) != 0) {
    function_ = op;
    return;
  }
  std::string_view name;
  if (nb::try_cast(op, name)) {
    const auto found =
        std::ranges::find(operators.begin() + 1, operators.end(), name, &Operator::name);
    index_ = static_cast<std::uint16_t>(found - operators.begin());
    if (found != operators.end()) return;
  }
  std::string names;
  for (const Operator& entry : std::span(operators).subspan(1))
    names += std::format("{}, ", entry.name);
  arrays::ArgumentInfo{operation, "op", false}.throw_invalid_argument(
      std::format("is {}, but must be one of {}or a function", nb::repr(op).c_str(), names));
}

std::string_view ObjectReduction::get_name(std::uint16_t index) {
  return index < operators.size() ? operators[index].name : "an unknown operator";
}

std::optional<ReduceOp> ObjectReduction::find_native_op(const Encoding& encoding) const {
  const auto op = operators[index_].native_op;
  if (!op || encoding.kind != Encoding::Kind::array || !supports(encoding.type, *op))
    return std::nullopt;
  // NumPy's average of integers is a float.
  const bool differs = *op == ReduceOp::average ? !is_floating(encoding.type)
                                                : *op == ReduceOp::product && encoding.is_complex;
  return differs ? std::nullopt : op;
}

nb::object ObjectReduction::combine(std::span<const IncomingPacket> packets) const {
  if (packets.empty()) return nb::none();
  const Operator& entry = operators[index_];
  nb::object result = deserialize(packets[0]);
  for (const IncomingPacket& packet : packets.subspan(1)) {
    const nb::object operand = deserialize(packet);
    result = function_.is_valid() ? function_(result, operand) : entry.apply(result, operand);
  }
  return entry.native_op == ReduceOp::average ? result / nb::int_(packets.size()) : result;
}

}  // namespace unisono::python::objects
