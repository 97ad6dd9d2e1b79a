#include "tensors/tensor.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <unordered_map>

#include "tensors/attributes.hpp"

namespace unisono::python::tensors {
namespace {

TensorType describe_type(nb::handle dtype) {
  TensorType type{.dtype = dtype.inc_ref(),
                  .name = nb::str(dtype).c_str(),
                  .element_bytes = nb::cast<std::size_t>(dtype.attr("itemsize")),
                  .is_complex = is_true(dtype.attr("is_complex"))};
  const std::string real_name =
      type.is_complex ? nb::str(dtype.attr("to_real")()).c_str() : type.name;
  for (int i = 0; i < data_type_count; ++i) {
    const auto candidate = static_cast<DataType>(i);
    if (real_name == std::format("torch.{}", name_of(candidate))) type.core_type = candidate;
  }
  return type;
}

const TensorType& get_type(nb::handle dtype) {
  static auto* const types = new std::unordered_map<PyObject*, TensorType>;
  const auto entry = types->find(dtype.ptr());
  if (entry != types->end()) return entry->second;
  return types->emplace(dtype.ptr(), describe_type(dtype)).first->second;
}

// The start of the function table of DLPack's C exchange API, major version 1.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* previous_api;
  std::array<void (*)(), 3> unused_functions;
  int (*describe_tensor)(void* object, nb::dlpack::dltensor* description);
};

struct TensorClass {
  nb::handle type;
  const ExchangeApi* exchange_api = nullptr;
};

const TensorClass& get_tensor_class() {
  static TensorClass result;
  if (result.type) return result;
  nb::object type = import_torch().attr("Tensor");
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (constexpr const char* name = "dlpack_exchange_api"; PyCapsule_IsValid(capsule.ptr(), name)) {
    const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), name));
    if (api->major_version == 1 && api->describe_tensor != nullptr) result.exchange_api = api;
  }
  result.type = type.release();
  return result;
}

void check_strided(nb::handle tensor) {
  const nb::object layout = get_attribute<"layout">(tensor);
  if (is_true(get_attribute<"is_nested">(tensor)))
    throw_argument_error("this operation needs a dense tensor, but got a nested one");
  if (!layout.is(get_attribute<"strided">(import_torch()))) {
    throw_argument_error("this operation needs a dense tensor, but got one with layout {}",
                         nb::str(layout).c_str());
  }
}

// This exception type tells the Python layer to use torch's dispatcher instead.
[[noreturn]] void throw_missing_storage(nb::handle tensor) {
  PyErr_Format(PyExc_NotImplementedError,
               "unisono: this operation needs a tensor with storage, but got a %S without",
               nb::inst_name(tensor).ptr());
  throw nb::python_error();
}

}  // namespace

Tensor::Tensor(nb::handle tensor) : object(nb::borrow(tensor)), argument(tensor) {
  if (!try_read_dlpack_description()) read_attributes();
}

bool Tensor::try_read_dlpack_description() {
  const auto& [plain_type, api] = get_tensor_class();
  if (api == nullptr || !object.type().is(plain_type)) return false;
  nb::dlpack::dltensor description;
  if (api->describe_tensor(object.ptr(), &description) != 0) {
    PyErr_Clear();
    return false;
  }
  if (description.device.device_type != nb::device::cpu::value || description.data == nullptr)
    return false;
  std::int64_t count = 1;
  for (std::int32_t axis = description.ndim; axis-- > 0; count *= description.shape[axis]) {
    if (description.shape[axis] != 1 && description.strides[axis] != count) return false;
  }
  static auto* const types = new std::unordered_map<std::uint32_t, const TensorType*>;
  const auto key = std::bit_cast<std::uint32_t>(description.dtype);
  if (const auto entry = types->find(key); entry != types->end()) {
    type = entry->second;
  } else {
    type = &get_type(get_attribute<"dtype">(object));
    if (!type->core_type || type->is_complex) return false;
    types->emplace(key, type);
  }
  data = static_cast<std::byte*>(description.data) + description.byte_offset;
  bytes = static_cast<std::size_t>(count) * type->element_bytes;
  is_cpu = is_contiguous = true;
  is_negated = is_true(call_method<"is_neg">(object));
  return true;
}

void Tensor::read_attributes() {
  try {
    type = &get_type(get_attribute<"dtype">(object));
    is_cpu = is_true(get_attribute<"is_cpu">(object));
    is_contiguous = is_true(call_method<"is_contiguous">(object));
    is_negated = is_true(call_method<"is_neg">(object));
    is_conjugated = type->is_complex && is_true(call_method<"is_conj">(object));
    bytes = nb::cast<std::size_t>(get_attribute<"nbytes">(object));
    data = static_cast<std::byte*>(PyLong_AsVoidPtr(call_method<"data_ptr">(object).ptr()));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    if (!nb::isinstance(object, get_tensor_class().type))
      throw_argument_error("expected a tensor, but got {}", nb::inst_name(object).c_str());
    check_strided(object);  // Other layouts lack some of those attributes.
    throw_missing_storage(object);
  }
  // A subclass that wraps another tensor has no storage, so its address is only its offset.
  const std::size_t offset = object.type().is(get_tensor_class().type)
                                 ? 0
                                 : nb::cast<std::size_t>(call_method<"storage_offset">(object));
  if (bytes == 0 ||
      (data != nullptr && reinterpret_cast<std::uintptr_t>(data) != offset * type->element_bytes))
    return;
  if (!nb::hasattr(object, "trigger_wait")) throw_missing_storage(object);
  const nb::handle wrapper = argument;
  *this = Tensor(object.attr("trigger_wait")());  // The result of a functional collective.
  argument = wrapper;
}

StridedView Tensor::get_view() const {
  const auto element_bytes = static_cast<std::int64_t>(type->element_bytes);
  if (is_contiguous)
    return {data,
            type->element_bytes,
            {static_cast<std::int64_t>(bytes) / element_bytes},
            {element_bytes}};
  using Integers = std::vector<std::int64_t>;
  StridedView view{data, type->element_bytes, nb::cast<Integers>(get_attribute<"shape">(object)),
                   nb::cast<Integers>(call_method<"stride">(object))};
  for (std::int64_t& stride : view.strides) stride *= element_bytes;
  return view;
}

}  // namespace unisono::python::tensors
