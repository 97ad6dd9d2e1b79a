#include <mpi.h>

#include <utility>

#include "base/text.hpp"
#include "timer.hpp"

namespace unisono::cli {
namespace {

MPI_Datatype to_mpi_type(DataType type) {
  switch (type) {
    case DataType::uint8:
      return MPI_UINT8_T;
    case DataType::int32:
      return MPI_INT32_T;
    case DataType::int64:
      return MPI_INT64_T;
    case DataType::float32:
      return MPI_FLOAT;
    case DataType::float64:
      return MPI_DOUBLE;
    default:
      throw_error(ErrorKind::invalid_argument, "MPI is not timed with {}", name_of(type));
  }
}

class MpiBackend final : public BenchBackend {
 public:
  MpiBackend() {
    MPI_Comm_rank(world_, &rank);
    MPI_Comm_size(world_, &size);
  }

  void run_operation(BenchOperation operation, const Buffer& input, const Buffer& output,
                     ReduceOp op) override {
    if (op != ReduceOp::sum || !std::in_range<int>(input.count))
      throw_error(ErrorKind::invalid_argument, "MPI is timed with sums of under 2^31 elements");
    MPI_Datatype type = to_mpi_type(input.type);
    void* source = input.data;
    void* target = output.data;
    const auto count = static_cast<int>(std::min(input.count, output.count));
    switch (operation) {
      case BenchOperation::all_reduce:
        MPI_Allreduce(MPI_IN_PLACE, target, count, type, MPI_SUM, world_);
        break;
      case BenchOperation::broadcast:
        MPI_Bcast(target, count, type, 0, world_);
        break;
      case BenchOperation::all_gather:
        MPI_Allgather(source, count, type, target, count, type, world_);
        break;
      case BenchOperation::reduce_scatter:
        MPI_Reduce_scatter_block(source, target, count, type, MPI_SUM, world_);
        break;
      case BenchOperation::all_to_all:
        MPI_Alltoall(source, count / size, type, target, count / size, type, world_);
        break;
      case BenchOperation::reduce:
        MPI_Reduce(source, target, count, type, MPI_SUM, 0, world_);
        break;
      case BenchOperation::gather:
        MPI_Gather(source, count, type, target, count, type, 0, world_);
        break;
      case BenchOperation::scatter:
        MPI_Scatter(source, count, type, target, count, type, 0, world_);
        break;
      case BenchOperation::barrier:
        MPI_Barrier(world_);
        break;
      case BenchOperation::send_receive:
        if (rank != 0)
          MPI_Recv(target, count, type, get_previous_rank(), 0, world_, MPI_STATUS_IGNORE);
        MPI_Send(source, count, type, get_next_rank(), 0, world_);
        if (rank == 0)
          MPI_Recv(target, count, type, get_previous_rank(), 0, world_, MPI_STATUS_IGNORE);
        break;
      case BenchOperation::exchange:
        MPI_Sendrecv(source, count, type, get_next_rank(), 0, target, count, type,
                     get_previous_rank(), 0, world_, MPI_STATUS_IGNORE);
        break;
    }
  }

  double reduce_max(double value) override {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, world_);
    return value;
  }

 private:
  MPI_Comm world_ = MPI_COMM_WORLD;
};

}  // namespace
}  // namespace unisono::cli

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  unisono::cli::MpiBackend backend;
  if (const int status = serve_requests(backend, argv[1])) MPI_Abort(MPI_COMM_WORLD, status);
  MPI_Finalize();
}
