#include "api/call.hpp"

#include "base/wire.hpp"
#include "collectives/selection.hpp"
#include "kernels/quantize.hpp"

namespace unisono {
namespace {

template <class Byte>
std::vector<Region> get_sorted_regions(const BlockList<Byte>& list, int local_rank) {
  std::vector<Region> regions;
  if (!list.buffer.empty()) regions.emplace_back(list.buffer, local_rank);
  for (int rank = 0; rank < std::ssize(list.blocks); ++rank) {
    if (!list.blocks[rank].empty()) regions.emplace_back(list.blocks[rank], rank);
  }
  std::sort(regions.begin(), regions.end());
  return regions;
}

}  // namespace

void throw_invalid_buffer(CallKind kind, std::string_view role, ConstBuffer buffer) {
  if (static_cast<int>(buffer.type) >= data_type_count) {
    throw_invalid_argument(kind, "the {} has the unknown type {}", role,
                           static_cast<int>(buffer.type));
  }
  if (buffer.count > max_element_count) {
    throw_invalid_argument(kind, "{}.count is {}, but the maximum is {}", role, buffer.count,
                           max_element_count);
  }
  throw_invalid_argument(kind, "{0}.data is null, but {0}.count is {1}", role, buffer.count);
}

void check_rank(CallKind kind, std::string_view role, int rank, int size) {
  if (rank >= 0 && rank < size) return;
  throw_invalid_argument(kind, "invalid {} rank {}: this group's ranks are 0 to {}", role, rank,
                         size - 1);
}

Call::Call(Communicator* owner, const Topology& topology, Tree& tree, CallKind kind)
    : Collective(owner), args_(*this, topology, tree) {
  signature.kind = kind;
  signature.extent_kind = Extent::pairwise;
}

bool Call::set_root(int rank) {
  check_rank(signature.kind, "root", rank, args_.topology.size());
  signature.root = rank;
  return rank == args_.topology.rank;
}

UNISONO_INLINE ConstBytes Call::check_buffer(std::string_view role, const ConstBuffer& buffer) {
  const ConstBytes checked_bytes = get_checked_bytes(signature.kind, role, buffer);
  if (std::exchange(has_type_, true) && buffer.type != signature.type) {
    throw_invalid_argument(signature.kind,
                           "all buffers must have one type, but the {} is {} and another is {}",
                           role, name_of(buffer.type), name_of(signature.type));
  }
  signature.type = buffer.type;
  return checked_bytes;
}

void Call::set_input(const ConstBuffer& data) { args_.input.buffer = check_buffer("input", data); }

void Call::set_output(const Buffer& data) {
  args_.output.buffer = to_writable(check_buffer("output", data));
}

std::size_t Call::split_evenly(std::string_view role, std::size_t count, std::size_t& block_bytes) {
  const auto rank_count = static_cast<std::size_t>(args_.topology.size());
  if (count % rank_count != 0) {
    throw_invalid_argument(signature.kind,
                           "the {} has {} elements, which cannot be split evenly among {} ranks",
                           role, count, rank_count);
  }
  block_bytes = count / rank_count * size_of(signature.type);
  return count / rank_count;
}

template <class Void, class Byte>
std::size_t Call::set_blocks(std::string_view role, std::span<const BasicBuffer<Void>> buffers,
                             BlockList<Byte>& list) {
  if (std::ssize(buffers) != args_.topology.size()) {
    throw_invalid_argument(signature.kind, "needs one {} for each of the {} ranks, but got {}",
                           role, args_.topology.size(), buffers.size());
  }
  list.blocks.reserve(buffers.size());
  for (const auto& buffer : buffers)
    list.blocks.emplace_back(to_writable(check_buffer(role, buffer)));
  return buffers[args_.topology.rank].count;
}

std::size_t Call::set_inputs(std::span<const ConstBuffer> buffers) {
  return set_blocks("input", buffers, args_.input);
}

std::size_t Call::set_outputs(std::span<const Buffer> buffers) {
  return set_blocks("output", buffers, args_.output);
}

void Call::set_reduction(const Reduction& reduction) {
  if (static_cast<int>(reduction.op) >= reduce_op_count) {
    throw_invalid_argument(signature.kind, "unknown reduction {}", static_cast<int>(reduction.op));
  }
  if (!supports(signature.type, reduction.op)) {
    throw_invalid_argument(signature.kind, "the reduction {} is not defined for {}",
                           name_of(reduction.op), name_of(signature.type));
  }
  if (get_descriptor(signature.kind).reduction == ReductionMode::prefix &&
      (reduction.op == ReduceOp::average || reduction.op == ReduceOp::premultiplied_sum)) {
    throw_invalid_argument(signature.kind, "the reduction {} is not defined for a scan",
                           name_of(reduction.op));
  }
  signature.op = reduction.op;
  factor = reduction.factor;
  if (!reduction.quantized) return;
  check_quantized(reduction);
  signature.quantized = true;
  args_.residual = reduction.residual;
}

void Call::check_quantized(const Reduction& reduction) const {
  const CallKind kind = signature.kind;
  if (get_descriptor(kind).reduction != ReductionMode::quantizable)
    throw_invalid_argument(kind, "only all_reduce can be quantized");
  if (reduction.op != ReduceOp::sum && reduction.op != ReduceOp::average) {
    throw_invalid_argument(kind, "only a sum or an average can be quantized, not {}",
                           name_of(reduction.op));
  }
  if (!kernels::can_quantize(signature.type)) {
    throw_invalid_argument(kind, "only float32, bfloat16 and float16 can be quantized, not {}",
                           name_of(signature.type));
  }
  const std::size_t count = args_.input.buffer.size() / size_of(signature.type);
  if (!reduction.residual.empty() && reduction.residual.size() != count) {
    throw_invalid_argument(kind, "the input has {} elements, but the residual has {}", count,
                           reduction.residual.size());
  }
  const Region residual(std::as_bytes(reduction.residual));
  if (residual.overlaps(Region(args_.input.buffer)) ||
      residual.overlaps(Region(args_.output.buffer)))
    throw_invalid_argument(kind, "the residual overlaps the data");
}

void Call::check_counts_match(std::size_t input_count, std::size_t output_count) const {
  if (input_count == output_count) return;
  const auto describe_block = [](const auto& list) {
    return list.block_bytes != 0 || !list.blocks.empty() ? "this rank's block of " : "";
  };
  throw_invalid_argument(signature.kind, "{}the input has {} elements, but {}the output has {}",
                         describe_block(args_.input), input_count, describe_block(args_.output),
                         output_count);
}

void Call::set_extent(std::size_t count) {
  signature.extent_kind = Extent::count;
  signature.extent = count;
}

template <class Void>
void Call::set_extent(std::span<const BasicBuffer<Void>> blocks) {
  // Equal blocks must match the non-_v form, which other ranks may be calling.
  set_extent(blocks[0].count);
  const auto is_even = [&](const auto& block) { return block.count == blocks[0].count; };
  if (std::ranges::all_of(blocks, is_even)) return;
  for (const auto& block : blocks) set_layout(block.count);
}
template void Call::set_extent(std::span<const Buffer>);
template void Call::set_extent(std::span<const ConstBuffer>);

void Call::set_layout(std::uint64_t layout) {
  signature.extent_kind = Extent::hash;
  signature.extent = wire::mix(signature.extent, layout) & Signature::max_extent;
}

void Call::finalize() {
  args_.input_is_copied = overlaps_out_of_place();
  bytes = std::max(args_.input.get_total_bytes(), args_.output.get_total_bytes());
  is_small = bytes <= max_small_bytes;
  is_copy_only = args_.topology.all_ranks.is_intra_node;
  if (is_small || !kernels::exceeds_cache(bytes)) return;
  const bool reads_output = !is_root_only(get_descriptor(signature.kind).input) &&
                            args_.output.blocks.empty() &&
                            args_.input.buffer.data() == args_.output.buffer.data() &&
                            args_.input.buffer.size() == args_.output.buffer.size();
  if (!reads_output) store_hint = kernels::StoreHint::streaming;
}

void Call::offer_segments(Staging& hooks) {
  const ConstBytes input = args_.input.buffer;
  const Bytes output = args_.output.buffer;
  const bool is_in_place = input.empty() || output.empty() || input.data() == output.data();
  args_.stages_segments = selection::is_segmented(args_.topology, signature, bytes) &&
                          is_in_place && !hooks.is_slow() &&
                          hooks.try_use_segments(output.empty() ? input : ConstBytes(output));
  if (args_.stages_segments) store_hint = kernels::StoreHint::cached;
}

// In place means that an input block is exactly the output block of the same rank. An unsplit
// buffer counts as this rank's block.
bool Call::overlaps_out_of_place() const {
  const auto& input = args_.input;
  const auto& output = args_.output;
  const int rank = args_.topology.rank;
  if (input.blocks.empty() && output.blocks.empty()) {
    return Region(input.buffer, rank).overlaps(Region(output.buffer, rank)) &&
           input[rank].data() != output[rank].data();
  }
  const auto outputs = get_sorted_regions(output, rank);
  for (std::size_t i = 1; i < outputs.size(); ++i) {
    if (outputs[i].overlaps(outputs[i - 1])) {
      throw_invalid_argument(signature.kind, "the outputs for ranks {} and {} overlap",
                             outputs[i - 1].rank, outputs[i].rank);
    }
  }
  return std::ranges::any_of(get_sorted_regions(input, rank), [&](const Region& region) {
    const auto first = std::ranges::upper_bound(outputs, region.begin, {}, &Region::end);
    return first != outputs.end() && first->overlaps(region) && *first != region;
  });
}

void Call::copy_input() {
  input_copy_.reserve(args_.input.get_total_bytes());
  args_.input.buffer = input_copy_.append(args_.input.buffer);
  for (ConstBytes& block : args_.input.blocks) block = input_copy_.append(block);
}

Task Call::run(Step& step) {
  if (args_.input_is_copied) copy_input();
  return collectives::entry_points.at(std::to_underlying(signature.kind))(step, args_);
}

}  // namespace unisono
