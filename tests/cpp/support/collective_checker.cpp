#include "support/collective_checker.hpp"

#include <algorithm>
#include <array>
#include <random>

#include "base/bytes.hpp"
#include "base/wire.hpp"

#include "base/text.hpp"

namespace unisono::testing {
namespace {

constexpr std::size_t guard_bytes = 64;

bool has_blocks(CallKind kind) {
  return is_per_rank(get_descriptor(kind).input) || is_per_rank(get_descriptor(kind).output);
}

bool is_scan(CallKind kind) { return get_descriptor(kind).reduction == ReductionMode::prefix; }

std::vector<ReduceOp> list_reductions_of_call(CallKind kind, DataType type) {
  auto ops = list_reductions(type);
  std::erase_if(ops, [&](ReduceOp op) {
    return is_scan(kind) && (op == ReduceOp::average || op == ReduceOp::premultiplied_sum);
  });
  return ops;
}

double get_factor(int rank) { return std::array{0.5, 2.0, -1.0}[rank % 3]; }

template <class Void>
BasicBuffer<Void> join_blocks(const std::vector<BasicBuffer<Void>>& blocks) {
  if (blocks.empty()) return {};
  return {blocks[0].data, blocks[0].count * blocks.size(), blocks[0].type};
}

std::size_t get_total_bytes(const std::vector<Data>& blocks) {
  std::size_t bytes = 0;
  for (const Data& block : blocks) bytes += block.size();
  return bytes;
}

}  // namespace

// Uses no distributions, because only the generator's raw output is the same on every platform.
Case Case::create_random(std::uint64_t seed, int size, std::size_t max_bytes) {
  std::mt19937_64 random(seed);
  Case result{.seed = seed};
  // all_reduce has the most algorithms, so it gets the highest probability.
  result.kind =
      random() % 3 == 0 ? CallKind::all_reduce : static_cast<CallKind>(random() % collective_count);
  result.type = static_cast<DataType>(random() % data_type_count);
  const auto ops = list_reductions_of_call(result.kind, result.type);
  result.op = ops[random() % ops.size()];
  if (size > 16 && is_floating(result.type)) result.type = DataType::float64;
  const bool is_unsplit = !has_blocks(result.kind);
  const std::size_t max_count =
      max_bytes / size_of(result.type) / (is_unsplit ? 1 : static_cast<std::size_t>(size));
  const std::uint64_t shift = random() % 2 == 0 ? 0 : random() % 16;
  result.count = random() % ((max_count >> shift) + 1);
  result.root = static_cast<int>(random() % static_cast<std::uint64_t>(size));
  result.uneven = !is_unsplit && random() % 2 == 0;
  result.in_place = random() % 2 == 0;
  return result;
}

std::string Case::describe() const {
  return format_text("{} of {} x {} ({}, root {}{}{}, seed {})", get_call_name(kind), count,
                     name_of(type), name_of(op), root, uneven ? ", uneven" : "",
                     in_place ? ", in place" : "", seed);
}

CollectiveChecker::CollectiveChecker(const Case& test_case, int rank, int size)
    : reduction(test_case.op, get_factor(rank)), case_(test_case), rank_(rank), size_(size) {
  const auto input_blocks = get_input_blocks();
  const auto output_blocks = get_output_blocks();
  // In place, an unsplit buffer aliases this rank's block of the split one.
  std::size_t input_offset = guard_bytes;
  std::size_t output_offset = 2 * guard_bytes + get_total_bytes(input_blocks);
  if (case_.in_place && !input_blocks.empty() && !output_blocks.empty()) {
    output_offset = guard_bytes;
    for (int i = 0; i < rank && input_blocks.size() != output_blocks.size(); ++i) {
      (input_blocks.size() == 1 ? input_offset : output_offset) +=
          (input_blocks.size() == 1 ? output_blocks : input_blocks)[i].size();
    }
  }
  memory_.assign(3 * guard_bytes + get_total_bytes(input_blocks) + get_total_bytes(output_blocks),
                 std::byte{0xa5});
  for (const Data& data : input_blocks) {
    std::ranges::copy(data, &memory_[input_offset]);
    inputs.emplace_back(&memory_[input_offset], data.size() / size_of(case_.type), case_.type);
    input_offset += data.size();
  }
  expected_ = memory_;
  for (const Data& data : output_blocks) {
    if (case_.kind != CallKind::exclusive_scan || rank != 0)
      std::ranges::copy(data, &expected_[output_offset]);
    outputs.emplace_back(&memory_[output_offset], data.size() / size_of(case_.type), case_.type);
    output_offset += data.size();
  }
}

// A rank of -1 means that the block does not depend on that rank.
std::size_t CollectiveChecker::get_block_count(int from, int to) const {
  if (!case_.uneven) return case_.count;
  if (case_.kind == CallKind::reduce_scatter) from = -1;
  const auto hash = wire::mix(wire::mix(case_.seed, static_cast<std::uint64_t>(from)),
                              static_cast<std::uint64_t>(to));
  return hash % 4 == 0 ? 0 : (hash >> 8) % (case_.count + 1);
}

Data CollectiveChecker::generate_block(int from, int to) const {
  const auto seed = wire::mix(wire::mix(~case_.seed, static_cast<std::uint64_t>(from)),
                              static_cast<std::uint64_t>(to));
  return generate_data(case_.type, get_block_count(from, to), seed,
                       is_reduction(case_.kind) ? case_.values : Values::any);
}

Data CollectiveChecker::compute_reduction(int to) const {
  std::vector<Data> operands;
  std::vector<double> factors;
  int operand_count = size_;
  if (is_scan(case_.kind))
    operand_count = case_.kind == CallKind::scan ? rank_ + 1 : std::max(rank_, 1);
  for (int from = 0; from < operand_count; ++from) {
    operands.push_back(generate_block(from, to));
    factors.push_back(get_factor(from));
  }
  return reference_reduce(case_.type, case_.op, operands, factors);
}

std::vector<Data> CollectiveChecker::get_input_blocks() const {
  const Shape shape = get_descriptor(case_.kind).input;
  if (shape == Shape::none || (is_root_only(shape) && rank_ != case_.root)) return {};
  if (!is_per_rank(shape)) return {generate_block(rank_, -1)};
  std::vector<Data> blocks(static_cast<std::size_t>(size_));
  for (int to = 0; to < size_; ++to) blocks[to] = generate_block(rank_, to);
  return blocks;
}

std::vector<Data> CollectiveChecker::get_output_blocks() const {
  const Shape shape = get_descriptor(case_.kind).output;
  if (shape == Shape::none || (is_root_only(shape) && rank_ != case_.root)) return {};
  if (is_reduction(case_.kind))
    return {compute_reduction(case_.kind == CallKind::reduce_scatter ? rank_ : -1)};
  if (case_.kind == CallKind::broadcast) return {generate_block(case_.root, -1)};
  if (case_.kind == CallKind::scatter) return {generate_block(case_.root, rank_)};
  std::vector<Data> blocks(static_cast<std::size_t>(size_));
  for (int from = 0; from < size_; ++from) {
    blocks[from] = generate_block(from, case_.kind == CallKind::all_to_all ? rank_ : -1);
  }
  return blocks;
}

Work CollectiveChecker::start(Group& group, const CallOptions& call) {
  const ConstBuffer input = join_blocks(inputs);
  const Buffer output = join_blocks(outputs);
  const int root = case_.root;
  const bool is_uneven = case_.uneven;
  switch (case_.kind) {
    case CallKind::all_reduce:
      return group.all_reduce(input, output, reduction, call);
    case CallKind::reduce:
      return group.reduce(input, output, root, reduction, call);
    case CallKind::broadcast:
      return group.broadcast(input, output, root, call);
    case CallKind::all_gather:
      return is_uneven ? group.all_gather_v(input, outputs, call)
                       : group.all_gather(input, output, call);
    case CallKind::gather:
      return is_uneven ? group.gather_v(input, outputs, root, call)
                       : group.gather(input, output, root, call);
    case CallKind::scatter:
      return is_uneven ? group.scatter_v(inputs, output, root, call)
                       : group.scatter(input, output, root, call);
    case CallKind::reduce_scatter:
      return is_uneven ? group.reduce_scatter_v(inputs, output, reduction, call)
                       : group.reduce_scatter(input, output, reduction, call);
    case CallKind::all_to_all:
      return is_uneven ? group.all_to_all_v(inputs, outputs, call)
                       : group.all_to_all(input, output, call);
    case CallKind::scan:
      return group.scan(input, output, reduction.op, call);
    case CallKind::exclusive_scan:
      return group.exclusive_scan(input, output, reduction.op, call);
    default:
      return group.barrier(call);
  }
}

class CollectiveChecker::SlowStaging final : public Staging {
 public:
  explicit SlowStaging(CollectiveChecker& checker)
      : checker_(checker), device_memory_(checker.memory_), state_(device_memory_.size()) {}

  [[nodiscard]] bool is_slow() const override { return true; }
  void before() override { std::ranges::fill(checker_.memory_, std::byte{0x5a}); }
  void after() override { reach(checker_.memory_); }

  void reach(ConstBytes bytes) override {
    for (const std::byte& byte : bytes) {
      const auto offset = &byte - checker_.memory_.data();
      if (state_[offset] == 0) checker_.memory_[offset] = device_memory_[offset];
      state_[offset] |= 1;
    }
  }

  void produced(ConstBytes bytes) override {
    for (const std::byte& byte : bytes) {
      const auto offset = &byte - checker_.memory_.data();
      if (std::exchange(state_[offset], 3) != 1 || byte != checker_.expected_[offset])
        checker_.has_invalid_report_ = true;
    }
  }

 private:
  CollectiveChecker& checker_;
  Data device_memory_;
  std::vector<std::uint8_t> state_;  // 1 once reached, 3 once reported.
};

std::shared_ptr<Staging> CollectiveChecker::create_slow_staging() {
  return std::make_shared<SlowStaging>(*this);
}

std::string CollectiveChecker::verify() const {
  if (has_invalid_report_) return case_.describe() + " reported an output too early, or twice";
  if (to_string_view(memory_) == to_string_view(expected_))
    return {};  // Much faster than comparing vectors.
  return format_text("rank {} of {}: {} is wrong at byte {}", rank_, size_, case_.describe(),
                     std::ranges::mismatch(memory_, expected_).in1 - memory_.begin());
}

std::vector<Case> list_cases(int size, const std::vector<std::size_t>& counts) {
  std::vector<Case> cases;
  const auto add = [&](CallKind kind, DataType type, ReduceOp op) {
    for (const std::size_t count : counts) {
      const std::uint64_t n = cases.size();
      cases.push_back({kind, type, op, count, static_cast<int>(n / 3 % size),
                       has_blocks(kind) && n / 2 % 2 == 0, n % 2 == 0, Values::moderate, n});
    }
  };
  for (const DataType type : list_data_types()) {
    for (std::size_t index = 1; index < collective_count; ++index) {
      const auto kind = static_cast<CallKind>(index);
      for (const ReduceOp op :
           is_reduction(kind) ? list_reductions_of_call(kind, type) : std::vector{ReduceOp::sum})
        add(kind, type, op);
    }
  }
  return cases;
}

void run_all_cases(Group& group, int random_case_count, std::size_t max_bytes) {
  std::vector<Case> cases = list_cases(group.size(), {0, 1, 77});
  for (int i = 0; i < random_case_count; ++i) {
    cases.push_back(Case::create_random(100 * group.size() + i, group.size(), max_bytes));
  }

  // Up to four calls are in flight, and each rank makes a different subset of them blocking.
  std::vector<std::pair<std::unique_ptr<CollectiveChecker>, Work>> pending;
  for (std::size_t i = 0; i < cases.size(); ++i) {
    // If all inputs are reduced in one step in rank order, the reference rounds identically.
    const bool in_rank_order =
        (group.transport() == "shm" && group.size() <= 16) ||
        (group.transport() == "tcp" && group.size() <= 8 && cases[i].kind != CallKind::reduce);
    if (in_rank_order && !is_scan(cases[i].kind)) cases[i].values = Values::any;
    auto checker = std::make_unique<CollectiveChecker>(cases[i], group.rank(), group.size());
    Work work = checker->start(group, {.async = wire::mix(i, group.rank()) % 3 == 0});
    pending.emplace_back(std::move(checker), std::move(work));
    if (pending.size() < 4 && i + 1 < cases.size()) continue;
    for (const auto& [pending_checker, handle] : pending) handle.wait();
    for (const auto& [pending_checker, handle] : pending) {
      if (const auto error = pending_checker->verify(); !error.empty())
        throw std::runtime_error(error);
    }
    pending.clear();
  }
}

}  // namespace unisono::testing
