// Turns the tensors of one operation into buffers, and references them until it has completed.
#pragma once

#include <optional>

#include "staging/host_staging.hpp"
#include "tensors/tensor.hpp"

namespace unisono::python::tensors {

/// A contiguous CPU tensor is used in place, and any other CPU tensor gets a contiguous copy. The
/// buffer of a device tensor serves only to validate the call. Adding tensors and destruction
/// require the GIL.
class TensorStaging final : public HostStaging {
 public:
  struct DeviceTensor {
    Tensor tensor;
    Access access;
  };

  /// `reduce_op` is set for an operation that does arithmetic.
  explicit TensorStaging(std::optional<ReduceOp> reduce_op) : reduce_op_(reduce_op) {}

  void add_reference(nb::handle object) { references_.push_back(nb::borrow(object)); }
  Buffer add_tensor(const Tensor& tensor, Access access);
  /// Treats the CPU tensors that are added from now on as device tensors.
  void defer_host_tensors() { defers_host_tensors_ = true; }
  std::vector<ConstBuffer> add_inputs(std::span<const Tensor> tensors);
  /// Outputs may overlap, as in `[tensor] * n`. The last one is then written last.
  std::vector<Buffer> add_outputs(std::span<const Tensor> tensors);
  /// See add_fusion_buffer(). A single tensor is not copied.
  Buffer add_fused(std::span<const Tensor> tensors, int block_count, Access access);

  [[nodiscard]] std::span<const DeviceTensor> get_device_tensors() const { return device_tensors_; }
  /// The size of all inputs or of all outputs, whichever is larger.
  [[nodiscard]] std::size_t get_max_bytes() const { return std::max(read_bytes_, written_bytes_); }

 private:
  Buffer add_host_tensor(const Tensor& tensor, Access access);
  Buffer add_device_tensor(const Tensor& tensor, Access access);

  std::optional<ReduceOp> reduce_op_;
  const TensorType* type_ = nullptr;
  bool defers_host_tensors_ = false;
  std::size_t read_bytes_ = 0;
  std::size_t written_bytes_ = 0;
  std::vector<nb::object> references_;
  std::vector<DeviceTensor> device_tensors_;
};

}  // namespace unisono::python::tensors
