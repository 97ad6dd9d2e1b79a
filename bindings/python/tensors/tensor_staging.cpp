#include "tensors/tensor_staging.hpp"

#include "tensors/attributes.hpp"
#include "tensors/conversions.hpp"

namespace unisono::python::tensors {
namespace {

bool is_float8(const TensorType& type) { return type.name.starts_with("torch.float8"); }

bool supports_reduction(const TensorType& type, ReduceOp op) {
  if (!type.core_type) return is_float8(type) && supports(DataType::float32, op);
  if (!type.is_complex) return supports(*type.core_type, op);
  return op == ReduceOp::sum || op == ReduceOp::average || op == ReduceOp::premultiplied_sum;
}

// Of a strided tensor, only the first element is considered.
bool may_overlap(std::span<const Tensor> tensors) {
  std::vector<std::pair<const std::byte*, std::size_t>> ranges;
  ranges.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    if (tensor.bytes != 0)
      ranges.emplace_back(tensor.data, tensor.is_contiguous ? tensor.bytes : 1);
  }
  std::ranges::sort(ranges);
  return std::ranges::adjacent_find(ranges, [](const auto& first, const auto& second) {
           return first.first + first.second > second.first;
         }) != ranges.end();
}

}  // namespace

Buffer TensorStaging::add_tensor(const Tensor& tensor, Access access) {
  if (type_ != nullptr && type_ != tensor.type) {
    throw_argument_error("all tensors of a call must have one dtype, but got {} and {}",
                         type_->name, tensor.type->name);
  }
  type_ = tensor.type;
  if (reduce_op_ && !supports_reduction(*type_, *reduce_op_)) {
    throw_argument_error("the reduction {} is not defined for {}", name_of(*reduce_op_),
                         type_->name.substr(type_->name.find('.') + 1));
  }
  if (is_written(access) && !tensor.is_contiguous && tensor.get_view().repeats_elements()) {
    throw_argument_error(
        "several elements of an output refer to a single memory location; call clone() first");
  }
  if (is_read(access)) read_bytes_ += tensor.bytes;
  if (is_written(access)) written_bytes_ += tensor.bytes;
  if (tensor.is_cpu && !defers_host_tensors_) return add_host_tensor(tensor, access);
  return add_device_tensor(tensor, access);
}

// Each tensor gets its own range of addresses that no memory has, so that none overlap.
Buffer TensorStaging::add_device_tensor(const Tensor& tensor, Access access) {
  device_tensors_.push_back({tensor, access});
  const std::uintptr_t address =
      UINTPTR_MAX / 2 + 8 * (read_bytes_ + written_bytes_ - tensor.bytes);
  void* data = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  if (reduce_op_ && !type_->core_type) return {data, tensor.bytes, DataType::float32};
  const DataType type = type_->core_type.value_or(DataType::uint8);
  return {data, tensor.bytes / size_of(type), type};
}

// A complex number is two reals, and a type that the core does not know is a number of bytes.
Buffer TensorStaging::add_host_tensor(const Tensor& tensor, Access access) {
  add_reference(tensor.object);
  const DataType type = type_->core_type.value_or(DataType::uint8);
  if (tensor.is_negated || tensor.is_conjugated)
    return add_view(tensor.get_view(), type, access, make_sign_conversion(tensor));
  if (reduce_op_ && !type_->core_type)
    return add_view(tensor.get_view(), DataType::float32, access, make_float8_conversion(*type_));
  if (!tensor.is_contiguous) return add_view(tensor.get_view(), type, access);
  return {tensor.data, tensor.bytes / size_of(type), type};
}

std::vector<ConstBuffer> TensorStaging::add_inputs(std::span<const Tensor> tensors) {
  std::vector<ConstBuffer> buffers;
  buffers.reserve(tensors.size());
  for (const Tensor& tensor : tensors) buffers.emplace_back(add_tensor(tensor, Access::read));
  return buffers;
}

std::vector<Buffer> TensorStaging::add_outputs(std::span<const Tensor> tensors) {
  const bool has_overlap = may_overlap(tensors);
  std::vector<Buffer> buffers;
  buffers.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    Buffer buffer = add_tensor(tensor, Access::write);
    if (has_overlap && buffer.data == tensor.data)
      buffer = add_view(tensor.get_view(), buffer.type, Access::write);
    buffers.push_back(buffer);
  }
  return buffers;
}

Buffer TensorStaging::add_fused(std::span<const Tensor> tensors, int block_count, Access access) {
  if (tensors.size() == 1) return add_tensor(tensors[0], access);
  std::vector<Buffer> parts;
  parts.reserve(tensors.size());
  for (const Tensor& tensor : tensors) parts.push_back(add_tensor(tensor, access));
  return add_fusion_buffer(std::move(parts), block_count, access);
}

}  // namespace unisono::python::tensors
