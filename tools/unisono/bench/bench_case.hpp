// The benchmark backend for a unisono::Group.
#pragma once

#include "bench/bench_cell.hpp"
#include "unisono/unisono.hpp"

namespace unisono::cli {

class GroupBackend : public BenchBackend {
 public:
  explicit GroupBackend(Group& group) : group_(group) {
    rank = group.rank();
    size = group.size();
  }

  std::shared_ptr<std::byte> allocate(std::size_t bytes, MemoryKind kind) override {
    return kind == MemoryKind::shared ? group_.allocate(bytes)
                                      : BenchBackend::allocate(bytes, kind);
  }

  void run_operation(BenchOperation operation, const Buffer& input, const Buffer& output,
                     ReduceOp op) override {
    switch (operation) {
      case BenchOperation::all_reduce:
        group_.all_reduce(input, op);
        break;
      case BenchOperation::broadcast:
        group_.broadcast(input, 0);
        break;
      case BenchOperation::all_gather:
        group_.all_gather(input, output);
        break;
      case BenchOperation::reduce_scatter:
        group_.reduce_scatter(input, output, op);
        break;
      case BenchOperation::all_to_all:
        group_.all_to_all(input, output);
        break;
      case BenchOperation::reduce:
        group_.reduce(input, output, 0, op);
        break;
      case BenchOperation::gather:
        group_.gather(input, output, 0);
        break;
      case BenchOperation::scatter:
        group_.scatter(input, output, 0);
        break;
      case BenchOperation::barrier:
        group_.barrier();
        break;
      case BenchOperation::send_receive:
        if (rank != 0) group_.receive(output, get_previous_rank());
        group_.send(input, get_next_rank());
        if (rank == 0) group_.receive(output, get_previous_rank());
        break;
      case BenchOperation::exchange:
        group_.send_receive(input, get_next_rank(), output, get_previous_rank());
        break;
    }
  }

  double reduce_max(double value) override {
    group_.all_reduce({&value, 1}, ReduceOp::max);
    return value;
  }

 private:
  Group& group_;
};

/// A cell that times a group on heap buffers. `operation` is one of bench_operations.
class BenchCase : GroupBackend, public BenchCell {
 public:
  BenchCase(Group& group, std::string_view operation, DataType type, std::size_t bytes)
      : GroupBackend(group), BenchCell(*this, {*parse_bench_operation(operation), type, bytes}) {}
};

}  // namespace unisono::cli
