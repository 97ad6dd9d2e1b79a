#include "arrays/array.hpp"

#include <nanobind/stl/string_view.h>

#include <format>
#include <optional>

#include "cached_object.hpp"

namespace unisono::python::arrays {
namespace {

constexpr std::string_view read_only_message = "is read-only, but the call writes to it";

constexpr std::string_view objects_message =
    "holds references to Python objects, which only the *_object operations can transfer";

// None unless `object` has a NumPy dtype.
nb::object get_numpy_dtype(nb::handle object) {
  nb::object dtype = get_dtype_attribute(object);
  return nb::hasattr(dtype, "hasobject") ? dtype : nb::none();
}

// In a format string of the buffer protocol, field names are enclosed in colons.
bool has_object_field(std::string_view format) {
  bool is_in_name = false;
  for (const char letter : format) {
    is_in_name ^= letter == ':';
    if (letter == 'O' && !is_in_name) return true;
  }
  return false;
}

std::uint32_t compute_checksum(std::string_view text) {
  return nb::cast<std::uint32_t>(
      nb::module_::import_("zlib").attr("crc32")(nb::bytes(text.data(), text.size())));
}

// nanobind does not report why a conversion failed, so call __dlpack__ again to get the error.
std::string describe_dlpack_failure(nb::handle object) {
  const auto type = nb::inst_name(object);
  if (!nb::hasattr(object, "__dlpack__"))
    return std::format("must be an array, but its type is {}", type.c_str());
  try {
    object.attr("__dlpack__")();
  } catch (const nb::python_error& error) {
    return std::format("cannot be shared: {}", nb::str(error.value()).c_str());
  }
  return std::format("is a {} that cannot be shared", type.c_str());
}

}  // namespace

void ArgumentInfo::throw_invalid_argument(std::string_view reason) const {
  const auto subscript = index < 0 ? "" : std::format("[{}]", index);
  throw Error(ErrorKind::invalid_argument,
              std::format("{}: `{}{}` {}", operation, name, subscript, reason), -1, operation);
}

// Tries the buffer protocol first, because it is several times as fast as DLPack.
Array::Array(nb::handle object, const ArgumentInfo& argument) {
  if (view_.try_acquire(object, PyBUF_RECORDS_RO)) {
    init_from_buffer_view(argument);
    const auto number_type = view_.find_number_type();
    number_type ? void(element_type_ = *number_type) : set_plain_type(argument);
  } else if (try_import_dlpack(object, argument)) {
    init_from_dlpack(argument);
  } else if (!get_numpy_dtype(object).is_none() && view_.try_acquire(object, PyBUF_STRIDES)) {
    // NumPy has no format string for some dtypes, such as datetime64.
    init_from_buffer_view(argument);
    set_plain_type(argument);
  } else {
    argument.throw_invalid_argument(describe_dlpack_failure(object));
  }
}

std::string Array::describe_elements() const {
  if (view_.obj == nullptr) {
    return std::format("elements with DLPack's code {} and {} bits", tensor_.dtype().code,
                       tensor_.dtype().bits);
  }
  const nb::object dtype = get_numpy_dtype(view_.obj);
  return dtype.is_none() ? std::format("elements of the format '{}'", view_.get_format())
                         : std::format("the dtype {}", nb::str(dtype).c_str());
}

void Array::init_from_buffer_view(const ArgumentInfo& argument) {
  if (argument.is_written && view_.readonly != 0)
    argument.throw_invalid_argument(read_only_message);
  if (PyBuffer_IsContiguous(&view_, 'C') == 0) {
    strided_view_ = {static_cast<std::byte*>(view_.buf),
                     static_cast<std::size_t>(view_.itemsize),
                     {view_.shape, view_.shape + view_.ndim},
                     {view_.strides, view_.strides + view_.ndim}};
  }
  data_ = view_.buf;
  bytes_ = static_cast<std::size_t>(view_.len);
}

// The format string of a NumPy array depends on its alignment, so the dtype identifies the type.
void Array::set_plain_type(const ArgumentInfo& argument) {
  const auto element_bytes = static_cast<std::size_t>(view_.itemsize);
  // A program usually repeats one dtype. The GIL guards these, and the reference is owned.
  static nb::handle last_dtype;
  static ElementType last_type;
  static bool has_padding = false;
  nb::object dtype = get_dtype_attribute(view_.obj);
  if (!dtype.is(last_dtype)) {
    if (get_numpy_dtype(view_.obj).is_none()) {
      if (has_object_field(view_.get_format())) argument.throw_invalid_argument(objects_message);
      element_type_ = make_plain_type(element_bytes, compute_checksum(view_.get_format()));
      return;
    }
    if (nb::cast<bool>(dtype.attr("hasobject"))) argument.throw_invalid_argument(objects_message);
    const nb::object info = get_cached([] {
      return nb::getattr(nb::module_::import_("unisono._dtypes"), "describe_dtype");
    })(dtype);
    last_type = make_plain_type(element_bytes, nb::cast<std::uint32_t>(info[0]),
                                nb::cast<std::string_view>(info[1]));
    has_padding = nb::cast<bool>(info[2]);
    std::exchange(last_dtype, dtype.inc_ref()).dec_ref();
  }
  element_type_ = last_type;
  if (!argument.is_written || !has_padding) return;
  // The padding of a view such as array[["x", "z"]] holds the other fields.
  const nb::object base_dtype = get_numpy_dtype(nb::getattr(view_.obj, "base", nb::none()));
  if (!base_dtype.is_none() && !base_dtype.attr("names").is_none() && base_dtype.not_equal(dtype))
    argument.throw_invalid_argument("is a view of some fields, but the call writes whole elements");
}

bool Array::try_import_dlpack(nb::handle object, const ArgumentInfo& argument) {
  if (nb::ndarray<> writable;
      argument.is_written && nb::try_cast(object, writable, false) && writable.is_valid()) {
    tensor_ = nb::ndarray<nb::ro>(writable);
    return true;
  }
  if (!nb::try_cast(object, tensor_, false) || !tensor_.is_valid()) return false;
  if (argument.is_written) argument.throw_invalid_argument(read_only_message);
  return true;
}

void Array::init_from_dlpack(const ArgumentInfo& argument) {
  if (const int device = tensor_.device_type();
      device != nb::device::cpu::value && device != nb::device::cuda_host::value) {
    argument.throw_invalid_argument("is not in CPU memory");
  }
  bool is_contiguous = true;
  std::int64_t expected_stride = 1;
  for (std::size_t axis = tensor_.size() == 0 ? 0 : tensor_.ndim(); axis-- > 0;) {
    is_contiguous &= tensor_.shape(axis) == 1 || tensor_.stride(axis) == expected_stride;
    expected_stride *= static_cast<std::int64_t>(tensor_.shape(axis));
  }
  if (!is_contiguous) {
    strided_view_ = {static_cast<std::byte*>(const_cast<void*>(tensor_.data())),
                     tensor_.itemsize(),
                     {tensor_.shape_ptr(), tensor_.shape_ptr() + tensor_.ndim()},
                     {tensor_.stride_ptr(), tensor_.stride_ptr() + tensor_.ndim()}};
    for (std::int64_t& stride : strided_view_->strides)
      stride *= static_cast<std::int64_t>(tensor_.itemsize());
  }
  const auto type = tensor_.dtype();
  if (type.lanes != 1 || type.bits % 8 != 0)
    argument.throw_invalid_argument(std::format("has {}, which are packed", describe_elements()));
  data_ = const_cast<void*>(tensor_.data());
  bytes_ = tensor_.nbytes();
  element_type_ =
      find_number_type(static_cast<nb::dlpack::dtype_code>(type.code), tensor_.itemsize())
          .value_or(make_plain_type(tensor_.itemsize(), type.code << 8U | type.bits));
}

}  // namespace unisono::python::arrays
