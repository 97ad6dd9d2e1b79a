// One cell of a benchmark table: an operation at one size. The buffers, the verification and the
// timing loop are the same for every backend.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string_view>

#include "unisono/types.hpp"

namespace unisono::cli {

enum class BenchOperation : std::uint8_t {
  all_reduce,
  broadcast,
  all_gather,
  reduce_scatter,
  all_to_all,
  reduce,
  gather,
  scatter,
  barrier,
  send_receive,  // One pass around the ring: with two ranks, a round trip.
  exchange,      // Every rank sends to the next concurrently.
};

inline constexpr std::array<std::string_view, 11> bench_operations{
    "all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "reduce",
    "gather",     "scatter",   "barrier",    "send_receive",   "exchange"};

constexpr std::optional<BenchOperation> parse_bench_operation(std::string_view name) {
  const auto found = std::ranges::find(bench_operations, name);
  if (found == bench_operations.end()) return std::nullopt;
  return static_cast<BenchOperation>(found - bench_operations.begin());
}

inline std::optional<DataType> parse_data_type(std::string_view name) {
  for (int i = 0; i < number_type_count; ++i) {
    if (name == name_of(static_cast<DataType>(i))) return static_cast<DataType>(i);
  }
  return std::nullopt;
}

/// `shared` is memory from the library's allocator.
enum class MemoryKind : std::uint8_t { heap, shared };

/// A library under test.
class BenchBackend {
 public:
  virtual ~BenchBackend() = default;

  /// The root is rank 0. all_reduce and broadcast are in place.
  virtual void run_operation(BenchOperation operation, const Buffer& input, const Buffer& output,
                             ReduceOp op) = 0;
  /// Returns the maximum of `value` over all ranks. Also acts as a barrier.
  virtual double reduce_max(double value) = 0;
  /// All ranks must make the same calls.
  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes, MemoryKind kind);

  [[nodiscard]] int get_next_rank() const { return (rank + 1) % size; }
  [[nodiscard]] int get_previous_rank() const { return (rank + size - 1) % size; }

  int rank = 0;
  int size = 1;
};

struct BenchSpec {
  BenchOperation operation = BenchOperation::all_reduce;
  DataType type = DataType::float32;
  /// The size of a rank's larger buffer. It is rounded down to whole elements and equal blocks, but
  /// to at least one element per block.
  std::size_t bytes = 0;
  bool average = false;
  MemoryKind memory = MemoryKind::heap;
  /// Calls rotate through more buffers than fit in the cache.
  bool cold = false;

  bool operator==(const BenchSpec&) const = default;
};

class BenchCell {
 public:
  BenchCell(BenchBackend& backend, const BenchSpec& spec);

  [[nodiscard]] const BenchSpec& get_spec() const { return spec_; }
  [[nodiscard]] std::size_t get_byte_count() const {
    return std::max(input_count_, output_count_) * element_bytes_;
  }
  /// Runs the operation once on known data, and throws if an element of the result is wrong.
  void verify_result();
  /// The median over batches of the slowest rank's time for a call.
  double measure_median_microseconds(double seconds, std::size_t min_batch_count = 7);

 private:
  [[nodiscard]] int get_input_value(int rank, std::size_t index) const;
  /// The expected element at `index` of this rank's result, or -1 if this rank has no result.
  [[nodiscard]] int get_expected_value(std::size_t index) const;
  void fill_buffers();
  void run_once();
  double time_batch();

  BenchBackend& backend_;
  BenchSpec spec_;
  std::size_t block_elements_ = 0;
  std::size_t element_bytes_ = size_of(spec_.type);
  std::size_t input_count_ = 0;
  std::size_t output_count_ = 0;
  // Each holds `copy_count_` copies of its buffer, `stride_` bytes apart.
  std::shared_ptr<std::byte> input_;
  std::shared_ptr<std::byte> output_;
  std::size_t stride_ = 0;
  std::size_t copy_count_ = 1;
  std::size_t copy_index_ = 0;
  int calls_per_batch_ = 1;
};

}  // namespace unisono::cli
