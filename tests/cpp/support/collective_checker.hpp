// One collective call on seeded data, with its expected result.
#pragma once

#include <string>

#include "protocol/signature.hpp"
#include "support/reference.hpp"
#include "unisono/unisono.hpp"

namespace unisono::testing {

/// The same on all ranks.
struct Case {
  CallKind kind = CallKind::all_reduce;
  DataType type = DataType::float32;
  ReduceOp op = ReduceOp::sum;
  std::size_t count = 0;  // Elements per buffer or block; the maximum if blocks are uneven.
  int root = 0;
  bool uneven = false;
  bool in_place = false;
  Values values = Values::moderate;
  std::uint64_t seed = 1;

  static Case create_random(std::uint64_t seed, int size, std::size_t max_bytes);
  [[nodiscard]] std::string describe() const;
};

class CollectiveChecker {
 public:
  CollectiveChecker(const Case& test_case, int rank, int size);

  Work start(Group& group, const CallOptions& call = {});
  /// Returns a slow Staging that withholds input until reach(), and checks output in produced().
  std::shared_ptr<Staging> create_slow_staging();
  /// Describes any error in the output, the input or the guard bytes. Empty if there is none.
  [[nodiscard]] std::string verify() const;

  [[nodiscard]] std::vector<Data> get_input_blocks() const;
  [[nodiscard]] std::vector<Data> get_output_blocks() const;

  // One buffer, or one for each rank, or none where this rank has no input or no output.
  std::vector<ConstBuffer> inputs;
  std::vector<Buffer> outputs;
  Reduction reduction;

 private:
  class SlowStaging;

  [[nodiscard]] std::size_t get_block_count(int from, int to) const;
  [[nodiscard]] Data generate_block(int from, int to) const;
  [[nodiscard]] Data compute_reduction(int to) const;

  Case case_;
  int rank_;
  int size_;
  Data memory_;
  Data expected_;
  bool has_invalid_report_ = false;
};

/// Every operation with every type and reduction, at each of `counts`.
std::vector<Case> list_cases(int size, const std::vector<std::size_t>& counts);

/// Runs list_cases() at small sizes, then random cases of up to `max_bytes`. Throws on a mismatch.
void run_all_cases(Group& group, int random_case_count, std::size_t max_bytes);

}  // namespace unisono::testing
