// Two-shot on 8-bit data. Each rank quantizes its input for the owner of each shard. The owner adds
// these to its own input in float32, quantizes the sum and sends it to all. So a value is rounded
// twice for any number of ranks, and all ranks, including the owner, dequantize the same bytes.
// Two exchanges; for n ranks and C elements, 2.06 C (n - 1) / n bytes sent.
#include "collectives/algorithms/two_shot.hpp"
#include "collectives/selection.hpp"
#include "kernels/quantize.hpp"

namespace unisono::collectives {
namespace {

// Splits the data into rounds, and each round into one shard of whole quantization blocks per rank.
class QuantizedShards {
 public:
  static constexpr bool is_encoded = true;

  QuantizedShards(const CollectiveArgs& args, const Team& team, ConstBytes input, Bytes output,
                  std::size_t chunk_bytes)
      : team_(team), input_(input), output_(output), type_(args.signature.type) {
    if (args.signature.op == ReduceOp::average) divisor_ = static_cast<float>(args.topology.size());
    if (!args.residual.empty()) {
      residual_ =
          args.residual.data() + (output.data() - args.output.buffer.data()) / element_bytes_;
    }
    const std::size_t n = team.ranks.size();
    const std::size_t block_count =
        divide_up(input.size() / element_bytes_, kernels::values_per_block);
    const std::size_t max_shard_bytes = selection::get_quantized_shard_bytes(
        team, block_count * kernels::packed_block_bytes, chunk_bytes);
    const auto max_blocks = std::max<std::size_t>(max_shard_bytes / kernels::packed_block_bytes, 1);
    round_count_ = std::max<std::size_t>(divide_up(block_count, n * max_blocks), 1);
    shard_values_ = divide_up(block_count, n * round_count_) * kernels::values_per_block;
    scratch_.resize(n * kernels::get_packed_bytes(shard_values_));
    for (int i = 1; i < team.size(); ++i) addends_.push_back(get_scratch(i));
  }

  [[nodiscard]] std::size_t get_round_count() const { return round_count_; }
  Bytes get_result(std::size_t round, int offset) { return get_shard(round, offset).packed; }

  void send_operand(Step& step, std::size_t round, int offset) {
    const Shard shard = get_shard(round, offset);
    kernels::quantize({type_, shard.input, shard.packed.data(), shard.residual});
    step.send(team_.get_rank_at(offset), shard.packed);
  }

  void receive_operands(Step& step, std::size_t round) {
    const std::size_t size = get_shard(round, 0).packed.size();
    for (int i = 1; i < team_.size(); ++i)
      step.receive(team_.get_rank_at(i), {get_scratch(i), size});
  }

  void reduce_and_send(Step& step, std::size_t round) {
    const Shard shard = get_shard(round, 0);
    kernels::quantize(
        {type_, shard.input, shard.packed.data(), shard.residual, addends_, divisor_});
    step.send(team_.other_ranks, shard.packed);
  }

  void decode_result(std::size_t round, int offset) {
    const Shard shard = get_shard(round, offset);
    kernels::dequantize(type_, shard.packed.data(), shard.output);
  }

 private:
  struct Shard {
    ConstBytes input;
    Bytes output;
    float* residual;
    Bytes packed;  // In the scratch buffer of the shard's owner, which every step reuses.
  };

  Shard get_shard(std::size_t round, int offset) {
    const std::size_t first = (round * team_.size() + team_.get_index_at(offset)) * shard_values_;
    const ConstBytes input = slice(input_, first * element_bytes_, shard_values_ * element_bytes_);
    return {input, slice(output_, first * element_bytes_, input.size()),
            residual_ != nullptr && !input.empty() ? residual_ + first : nullptr,
            Bytes(get_scratch(offset), kernels::get_packed_bytes(input.size() / element_bytes_))};
  }

  std::byte* get_scratch(int offset) {
    return scratch_.data() + team_.get_index_at(offset) * kernels::get_packed_bytes(shard_values_);
  }

  const Team& team_;
  ConstBytes input_;
  Bytes output_;
  DataType type_;
  std::size_t element_bytes_ = size_of(type_);
  float divisor_ = 1;
  float* residual_ = nullptr;
  std::size_t round_count_ = 0;
  std::size_t shard_values_ = 0;
  std::vector<std::byte> scratch_;
  std::vector<const std::byte*> addends_;  // Into `scratch_`: valid after a move, not a copy.
};

}  // namespace

Task all_reduce_quantized(Step& step, const CollectiveArgs& args, const Team& team,
                          ConstBytes input, Bytes output) {
  args.stage_all_buffers(step);
  QuantizedShards shards(args, team, input, output, step.get_chunk_bytes());
  co_await all_reduce_two_shot(step, team, std::move(shards));
}

}  // namespace unisono::collectives
