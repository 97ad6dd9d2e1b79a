// Numbers, bytes and plain NumPy arrays bypass pickle, which would take longer than their transfer.
#include "objects/serialization.hpp"

#include <array>
#include <cstring>
#include <format>

#include "cached_object.hpp"

namespace unisono::python::objects {
namespace {

using Kind = Encoding::Kind;

static_assert(sizeof(Py_ssize_t) == sizeof(std::int64_t), "a shape is sent as it is in memory");

nb::object import_name(const char* module, const char* name) {
  return nb::module_::import_(module).attr(name);
}

nb::handle get_ndarray_type() {
  return get_cached([] { return import_name("numpy", "ndarray"); });
}

// Does not import NumPy.
bool is_exact_ndarray(nb::handle object) {
  static bool is_imported = false;
  if (!is_imported) {
    const nb::handle name = get_cached([] { return nb::str("numpy"); });
    const nb::handle module = PyDict_GetItem(PyImport_GetModuleDict(), name.ptr());
    is_imported = module.is_valid() && nb::hasattr(module, "ndarray");
  }
  return is_imported && object.type().is(get_ndarray_type());
}

struct NumpyType {
  nb::handle name;
  nb::handle dtype;
};

const NumpyType& get_numpy_type(const Encoding& encoding) {
  static std::array<std::array<NumpyType, number_type_count>, 2> types;  // Guarded by the GIL.
  const auto index = static_cast<std::size_t>(encoding.type);
  if (index >= number_type_count) throw_malformed_packet();
  NumpyType& type = types[encoding.is_complex ? 1 : 0][index];
  if (type.dtype.is_valid()) return type;
  const std::string text = encoding.is_complex
                               ? std::format("complex{}", 16 * size_of(encoding.type))
                               : std::string(name_of(encoding.type));
  nb::str name(text.c_str());
  nb::object dtype = import_name("numpy", "dtype")(name);
  return type = {name.release(), dtype.release()};
}

// If the NumPy array `object` has numbers in C order, acquires `view` and returns its encoding.
std::optional<Encoding> find_array_encoding(nb::handle object, arrays::BufferView& view) {
  if (!view.try_acquire(object, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) return std::nullopt;
  const auto type = view.find_number_type();
  if (!type) return std::nullopt;
  const Encoding encoding{Kind::array, type->type, type->is_complex};
  const nb::object dtype = get_dtype_attribute(object);
  const bool is_plain =
      dtype.is(get_numpy_type(encoding).dtype) || dtype.attr("metadata").is_none();
  return is_plain ? std::optional(encoding) : std::nullopt;
}

// Pickles an array inside another object as one constructor call, which takes a third of the time
// of NumPy's own method.
nb::object reduce_array(nb::handle object) {
  arrays::BufferView view;
  const auto encoding = is_exact_ndarray(object) ? find_array_encoding(object, view) : std::nullopt;
  if (!encoding) return nb::borrow(nb::not_implemented());
  const nb::handle buffer_type = get_cached([] { return import_name("pickle", "PickleBuffer"); });
  const nb::object shape = object.attr(get_cached([] { return nb::str("shape"); }));
  return nb::make_tuple(get_ndarray_type(),
                        nb::make_tuple(shape, get_numpy_type(*encoding).name, buffer_type(object)));
}

template <class T>
ConstBytes get_value_bytes(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

ConstBytes get_view_bytes(const Py_buffer& view) {
  return {static_cast<const std::byte*>(view.buf), static_cast<std::size_t>(view.len)};
}

template <class T>
T read_value(ConstBytes bytes, std::size_t index = 0) {
  if (bytes.size() < (index + 1) * sizeof(T)) throw_malformed_packet();
  T value;
  std::memcpy(&value, bytes.data() + index * sizeof value, sizeof value);
  return value;
}

// A writable buffer, which shares the memory of a large segment.
nb::object wrap_segment(const Segment& segment) {
  if (segment.memory) return make_memory_view(segment.memory, segment.bytes.size());
  return nb::bytearray(segment.bytes.data(), segment.bytes.size());
}

nb::object deserialize_array(const IncomingPacket& packet) {
  if (packet.segments.size() != 2) throw_malformed_packet();
  const ConstBytes sizes = packet.segments[0].bytes;
  nb::list shape;
  for (std::size_t axis = 0; axis < sizes.size() / sizeof(std::int64_t); ++axis)
    shape.append(read_value<std::int64_t>(sizes, axis));
  return get_ndarray_type()(shape, get_numpy_type(packet.encoding).dtype,
                            wrap_segment(packet.segments[1]));
}

nb::object deserialize_with_pickle(const IncomingPacket& packet) {
  const nb::handle loads = get_cached([] { return import_name("pickle", "loads"); });
  const nb::object stream = wrap_segment(packet.segments[0]);
  if (packet.segments.size() == 1) return loads(stream);
  nb::list buffers;
  for (const Segment& segment : std::span(packet.segments).subspan(1))
    buffers.append(wrap_segment(segment));
  return loads(stream, nb::arg("buffers") = buffers);
}

}  // namespace

OutgoingPacket Serializer::serialize(nb::handle object) {
  PyObject* pointer = object.ptr();
  if (PyFloat_CheckExact(pointer)) {
    const double value = PyFloat_AsDouble(pointer);
    return make_packet({Kind::real}, std::array{get_value_bytes(value)});
  }
  if (PyLong_CheckExact(pointer)) {
    int overflow = 0;
    const std::int64_t value = PyLong_AsLongLongAndOverflow(pointer, &overflow);
    if (overflow == 0) return make_packet({Kind::integer}, std::array{get_value_bytes(value)});
  }
  if (PyBytes_CheckExact(pointer))
    return make_packet({Kind::bytes}, std::array{pin_buffer(object)});
  if (auto packet = try_serialize_array(object)) return std::move(*packet);
  return serialize_with_pickle(object);
}

std::optional<OutgoingPacket> Serializer::try_serialize_array(nb::handle object) {
  if (!is_exact_ndarray(object)) return std::nullopt;
  arrays::BufferView& view = views_.emplace_back();
  const auto encoding = find_array_encoding(object, view);
  if (!encoding) return std::nullopt;
  const std::span shape(view.shape, static_cast<std::size_t>(view.ndim));
  return make_packet(*encoding, std::array{ConstBytes(std::as_bytes(shape)), get_view_bytes(view)});
}

OutgoingPacket Serializer::serialize_with_pickle(nb::handle object) {
  const nb::handle dump_object = get_cached([] {
    return import_name("unisono._pickler", "make_dump_function")(nb::cpp_function(reduce_array));
  });
  std::vector<ConstBytes> segments;
  const auto buffers = nb::cast<nb::list>(dump_object(object));
  for (const nb::handle buffer : buffers) segments.push_back(pin_buffer(buffer));
  return make_packet({Kind::pickle}, segments);
}

ConstBytes Serializer::pin_buffer(nb::handle object) {
  arrays::BufferView& view = views_.emplace_back();
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_ANY_CONTIGUOUS) != 0) throw nb::python_error();
  return get_view_bytes(view);
}

OutgoingPacket Serializer::make_packet(Encoding encoding,
                                       std::span<const ConstBytes> segments) const {
  std::size_t total_bytes = 0;
  for (const ConstBytes segment : segments) total_bytes += segment.size();
  if (total_bytes > max_object_bytes) {
    throw Error(ErrorKind::invalid_argument,
                std::format("{}: the serialized object has {} bytes, but the limit is {} ({} GiB)",
                            operation_, total_bytes, max_object_bytes, max_object_bytes >> 30),
                -1, operation_);
  }
  return {encoding, segments};
}

nb::object deserialize(const IncomingPacket& packet) {
  if (packet.segments.empty()) throw_malformed_packet();
  const ConstBytes first = packet.segments[0].bytes;
  switch (packet.encoding.kind) {
    case Kind::pickle:
      return deserialize_with_pickle(packet);
    case Kind::integer:
      return nb::int_(read_value<std::int64_t>(first));
    case Kind::real:
      return nb::float_(read_value<double>(first));
    case Kind::bytes:
      return nb::bytes(first.data(), first.size());
    case Kind::array:
      return deserialize_array(packet);
  }
  throw_malformed_packet();
}

}  // namespace unisono::python::objects
