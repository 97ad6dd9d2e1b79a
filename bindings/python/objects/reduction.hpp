// The operators that reduce Python objects.
#pragma once

#include <optional>
#include <span>

#include "interpreter.hpp"
#include "objects/packet.hpp"

namespace unisono::python::objects {

class ObjectReduction {
 public:
  /// `op` is a name or a function of two objects, and must outlive the result. `operation` names
  /// the call in errors. Requires the GIL.
  ObjectReduction(std::string_view operation, nb::handle op);

  /// Identifies the operator on all ranks. All functions have the same index.
  [[nodiscard]] std::uint16_t get_index() const { return index_; }
  static std::string_view get_name(std::uint16_t index);
  /// The core's reduction that is equivalent for the arrays of `encoding`, if there is one.
  [[nodiscard]] std::optional<ReduceOp> find_native_op(const Encoding& encoding) const;
  /// Combines the objects from left to right. None if there are none. Requires the GIL.
  [[nodiscard]] nb::object combine(std::span<const IncomingPacket> packets) const;

 private:
  std::uint16_t index_ = 0;
  nb::handle function_;
};

}  // namespace unisono::python::objects
