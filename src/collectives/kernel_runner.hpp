// Runs a collective's copy and reduction kernels, on the thread pool if the call is large.
#pragma once

#include "kernels/reduce.hpp"
#include "kernels/thread_pool.hpp"
#include "protocol/operation.hpp"

namespace unisono {

class KernelRunner {
 public:
  explicit KernelRunner(ThreadPool& pool) : pool_(pool) {}

  /// Cores are idle only while the caller is waiting. Otherwise its own threads may need them.
  [[nodiscard]] bool uses_thread_pool() const {
    return operation_->bytes >= ThreadPool::min_call_bytes && pool_.has_workers() &&
           operation_->is_awaited.load(std::memory_order_relaxed);
  }

  void compute(ReduceOp op, const kernels::ReduceArgs& args) {
    const DataType type = operation_->signature.type;
    if (args.refill.input != nullptr || !uses_thread_pool()) return kernels::reduce(type, op, args);
    pool_.parallel_for(args.bytes, [&](std::size_t offset, std::size_t size) {
      std::vector<const std::byte*> inputs(args.inputs.begin(), args.inputs.end());
      for (const std::byte*& input : inputs) input += offset;
      std::byte* second = args.second_output != nullptr ? args.second_output + offset : nullptr;
      kernels::reduce(type, op, {inputs, args.output + offset, size, args.scale, second});
    });
  }

  void copy(std::byte* to, const std::byte* from, std::size_t size,
            kernels::StoreHint store_hint = kernels::StoreHint::cached) {
    if (to == from) return;
    const auto copy_part = [=](std::size_t offset, std::size_t part_bytes) {
      kernels::copy(to + offset, from + offset, part_bytes, store_hint);
    };
    uses_thread_pool() ? pool_.parallel_for(size, copy_part) : copy_part(0, size);
  }

 protected:
  const Collective* operation_ = nullptr;
  ThreadPool& pool_;
};

}  // namespace unisono
