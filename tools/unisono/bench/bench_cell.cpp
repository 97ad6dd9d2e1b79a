#include "bench/bench_cell.hpp"

#include <bit>
#include <vector>

#include "base/bytes.hpp"
#include "base/text.hpp"
#include "base/time.hpp"
#include "base/wire.hpp"

namespace unisono::cli {
namespace {

using Kind = BenchOperation;

// The data repeats, so that a gibibyte is fast to generate and verify. The period is prime, so a
// misplaced chunk is still detected.
constexpr std::size_t pattern_period = 16381;
// Several times the size of a core's last-level cache.
constexpr std::size_t cold_working_set_bytes = 128 * MiB;

// Encodes `value`, from 0 to 127, as an element of `type` in the low bytes of the result.
std::uint64_t encode_element(DataType type, int value) {
  const auto float_bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
  switch (type) {
    case DataType::boolean:
      return value != 0 ? 1 : 0;
    case DataType::float16:
      return value != 0 ? (float_bits >> 13) - (112U << 10) : 0;
    case DataType::bfloat16:
      return float_bits >> 16;
    case DataType::float32:
      return float_bits;
    case DataType::float64:
      return std::bit_cast<std::uint64_t>(static_cast<double>(value));
    default:
      return static_cast<std::uint64_t>(value);
  }
}

}  // namespace

std::shared_ptr<std::byte> BenchBackend::allocate(std::size_t bytes, MemoryKind kind) {
  if (kind == MemoryKind::shared)
    throw_error(ErrorKind::invalid_argument, "the library has no shared-memory allocator");
  return {new std::byte[bytes], [](const std::byte* memory) { delete[] memory; }};
}

BenchCell::BenchCell(BenchBackend& backend, const BenchSpec& spec)
    : backend_(backend), spec_(spec) {
  const Kind kind = spec.operation;
  const auto world_size = static_cast<std::size_t>(backend.size);
  const bool split_input =
      kind == Kind::reduce_scatter || kind == Kind::scatter || kind == Kind::all_to_all;
  const bool split_output =
      kind == Kind::all_gather || kind == Kind::gather || kind == Kind::all_to_all;
  const bool in_place = kind == Kind::all_reduce || kind == Kind::broadcast;
  if (kind != Kind::barrier && spec.bytes != 0) {
    const std::size_t block_count = split_input || split_output ? world_size : 1;
    block_elements_ = std::max<std::size_t>(spec.bytes / element_bytes_ / block_count, 1);
  }
  input_count_ = block_elements_ * (split_input ? world_size : 1);
  output_count_ = block_elements_ * (split_output ? world_size : 1);
  // Prefetchers stop at the end of a page, and the extra line spreads copies over the cache's sets.
  stride_ = round_up(get_byte_count(), 4 * KiB) + 64;
  if (spec.cold) copy_count_ = divide_up(cold_working_set_bytes, stride_);
  const std::size_t last_offset = (copy_count_ - 1) * stride_;
  input_ = backend.allocate(last_offset + input_count_ * element_bytes_, spec.memory);
  output_ = input_;
  if (!in_place)
    output_ = backend.allocate(last_offset + output_count_ * element_bytes_, spec.memory);
}

// Sums are exact in every type: values are below 8, and at most 16 per index are nonzero. For an
// average, each index has a base from 1 to 6, plus 1 on one rank and minus 1 on the next.
int BenchCell::get_input_value(int rank, std::size_t index) const {
  index %= pattern_period;
  const auto rank_index = static_cast<std::size_t>(rank);
  const int world_size = backend_.size;
  if (spec_.average) {
    const int offset = rank % 2 == 1 ? -1 : static_cast<int>(rank + 1 < world_size);
    return 1 + static_cast<int>(wire::mix(0, index) % 6) + offset;
  }
  if (world_size > 16 && (rank_index + index) % divide_up(world_size, 16) != 0) return 0;
  return static_cast<int>(wire::mix(rank_index << 48, index) % 8);
}

int BenchCell::get_expected_value(std::size_t index) const {
  const int rank = backend_.rank;
  const std::size_t local_block_offset = static_cast<std::size_t>(rank) * block_elements_;
  const auto owner = static_cast<int>(index / block_elements_);
  const auto reduce_at = [&](std::size_t position) {
    int sum = 0;
    for (int peer = 0; peer < backend_.size; ++peer) sum += get_input_value(peer, position);
    return spec_.average ? sum / backend_.size : sum;
  };
  switch (spec_.operation) {
    case Kind::all_reduce:
      return reduce_at(index);
    case Kind::reduce:
      return rank == 0 ? reduce_at(index) : -1;
    case Kind::reduce_scatter:
      return reduce_at(local_block_offset + index);
    case Kind::broadcast:
      return get_input_value(0, index);
    case Kind::all_gather:
      return get_input_value(owner, index % block_elements_);
    case Kind::gather:
      return rank == 0 ? get_input_value(owner, index % block_elements_) : -1;
    case Kind::scatter:
      return get_input_value(0, local_block_offset + index);
    case Kind::all_to_all:
      return get_input_value(owner, local_block_offset + index % block_elements_);
    default:
      return get_input_value(backend_.get_previous_rank(), index);
  }
}

void BenchCell::fill_buffers() {
  static_assert(std::endian::native == std::endian::little);
  const std::size_t input_bytes = input_count_ * element_bytes_;
  std::vector<std::byte> pattern(std::min(pattern_period, input_count_) * element_bytes_);
  for (std::size_t i = 0; i < pattern.size() / element_bytes_; ++i) {
    const std::uint64_t bits = encode_element(spec_.type, get_input_value(backend_.rank, i));
    std::memcpy(&pattern[i * element_bytes_], &bits, element_bytes_);
  }
  for (std::size_t copy = 0; copy < copy_count_; ++copy) {
    std::fill_n(output_.get() + copy * stride_, output_count_ * element_bytes_, std::byte{0xee});
    for (std::size_t position = 0; position < input_bytes; position += pattern.size()) {
      copy_bytes(input_.get() + copy * stride_ + position, pattern.data(),
                 std::min(pattern.size(), input_bytes - position));
    }
  }
}

void BenchCell::verify_result() {
  fill_buffers();
  copy_index_ = 0;
  run_once();
  const auto check_element = [&](bool is_correct, std::size_t index) {
    if (is_correct) return;
    throw_error(ErrorKind::mismatch, "{} of {} bytes: rank {} has a wrong result from index {} on",
                bench_operations[static_cast<std::size_t>(spec_.operation)], get_byte_count(),
                backend_.rank, index);
  };
  for (std::size_t first = 0; first < output_count_ && get_expected_value(first) >= 0;
       first += block_elements_) {
    const std::byte* block = output_.get() + first * element_bytes_;
    for (std::size_t i = 0; i < std::min(pattern_period, block_elements_); ++i) {
      const std::uint64_t bits = encode_element(spec_.type, get_expected_value(first + i));
      check_element(std::memcmp(block + i * element_bytes_, &bits, element_bytes_) == 0, first + i);
    }
    for (std::size_t i = pattern_period; i < block_elements_; i += pattern_period) {
      const std::size_t bytes = std::min(pattern_period, block_elements_ - i) * element_bytes_;
      check_element(std::memcmp(block + i * element_bytes_, block, bytes) == 0, first + i);
    }
  }
}

void BenchCell::run_once() {
  const std::size_t offset = copy_index_ * stride_;
  if (++copy_index_ == copy_count_) copy_index_ = 0;
  backend_.run_operation(spec_.operation, {input_.get() + offset, input_count_, spec_.type},
                         {output_.get() + offset, output_count_, spec_.type},
                         spec_.average ? ReduceOp::average : ReduceOp::sum);
}

double BenchCell::time_batch() {
  backend_.reduce_max(0);
  const Instant start = Clock::now();
  for (int i = 0; i < calls_per_batch_; ++i) run_once();
  return backend_.reduce_max(std::chrono::duration<double>(Clock::now() - start).count());
}

// A batch lasts about a millisecond, so that clock reads and synchronization are negligible.
// Calibrating its length also warms the caches.
double BenchCell::measure_median_microseconds(double seconds, std::size_t min_batch_count) {
  constexpr double batch_seconds = 1e-3;
  constexpr double slow_seconds = 10 * batch_seconds;
  while (true) {
    double elapsed = time_batch();
    // A single batch may have been preempted.
    if (elapsed < slow_seconds) elapsed = std::min(elapsed, time_batch());
    if (elapsed >= batch_seconds / 2) break;
    calls_per_batch_ *= 2;
  }
  std::vector<double> times;
  while (seconds > 0 || times.size() < min_batch_count) seconds -= times.emplace_back(time_batch());
  std::ranges::sort(times);
  return times[times.size() / 2] / calls_per_batch_ * 1e6;
}

}  // namespace unisono::cli
