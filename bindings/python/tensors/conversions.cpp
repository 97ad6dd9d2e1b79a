#include "tensors/conversions.hpp"

#include <cstring>
#include <map>

#include "tensors/attributes.hpp"

namespace unisono::python::tensors {
namespace {

// Lookup tables computed by torch, so they cover every float8 format that it has.
struct Float8Tables {
  explicit Float8Tables(nb::handle dtype) {
    const auto torch = import_torch();
    const auto convert_all = [&](auto& table, const char* bits, nb::handle from, nb::handle to) {
      const nb::object values = torch.attr("arange")(table.size(), nb::arg("device") = "cpu")
                                    .attr("to")(torch.attr(bits))
                                    .attr("view")(from)
                                    .attr("to")(torch.attr("float32"))
                                    .attr("to")(to);
      std::memcpy(table.data(), Tensor(values).data, sizeof table);
    };
    convert_all(decoded, "uint8", dtype, nb::object(torch.attr("float32")));
    convert_all(encoded, "int16", nb::object(torch.attr("bfloat16")), dtype);
  }

  std::array<float, 1 << 8> decoded{};
  std::array<std::byte, 1 << 16> encoded{};  // By the bits of a bfloat16.
};

}  // namespace

Conversion make_sign_conversion(const Tensor& tensor) {
  const TensorType& type = *tensor.type;
  if (!type.core_type || !is_floating(*type.core_type))
    throw_argument_error("a negated view of {} is not supported; call resolve_neg()", type.name);
  // The sign is in the last byte of a component, and the imaginary component is the last.
  const std::size_t element_bytes = type.element_bytes;
  std::vector<std::size_t> sign_offsets;
  if (tensor.is_negated != tensor.is_conjugated) sign_offsets.push_back(element_bytes - 1);
  if (tensor.is_negated && type.is_complex) sign_offsets.push_back(element_bytes / 2 - 1);
  const auto flip_signs = [=](const std::byte* source, std::byte* destination, std::size_t count) {
    std::copy_n(source, count * element_bytes, destination);
    for (const std::size_t offset : sign_offsets) {
      for (std::size_t i = 0; i < count; ++i)
        destination[i * element_bytes + offset] ^= std::byte{0x80};
    }
  };
  return {element_bytes, flip_signs, flip_signs};
}

Conversion make_float8_conversion(const TensorType& type) {
  static auto* const cache = new std::map<const TensorType*, Float8Tables>;
  // Torch releases the GIL, so compute the tables before modifying the map.
  if (!cache->contains(&type)) cache->emplace(&type, Float8Tables(type.dtype));
  const Float8Tables* tables = &cache->at(&type);
  const auto decode = [tables](const std::byte* source, std::byte* destination, std::size_t count) {
    auto* values = reinterpret_cast<float*>(destination);
    for (std::size_t i = 0; i < count; ++i)
      values[i] = tables->decoded[std::to_integer<std::size_t>(source[i])];
  };
  // Rounding to odd in bfloat16 first does not change the result of rounding to fewer bits.
  const auto encode = [tables](const std::byte* source, std::byte* destination, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, source + i * sizeof bits, sizeof bits);
      destination[i] = tables->encoded[bits >> 16 | ((bits & 0xffff) != 0 ? 1 : 0)];
    }
  };
  return {sizeof(float), decode, encode};
}

}  // namespace unisono::python::tensors
