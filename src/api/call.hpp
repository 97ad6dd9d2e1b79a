// A collective call: validates its arguments and starts its algorithm.
#pragma once

#include <ranges>

#include "base/text.hpp"
#include "collectives/collectives.hpp"
#include "os/cpu.hpp"

namespace unisono {

template <class... Args>
[[noreturn]] UNISONO_COLD void throw_invalid_argument(CallKind kind,
                                                      std::format_string<Args...> format,
                                                      Args&&... args) {
  throw Error(
      ErrorKind::invalid_argument,
      format_text("{}: {}", get_call_name(kind), format_text(format, std::forward<Args>(args)...)),
      -1, get_call_name(kind));
}

inline constexpr int no_root = -1;
inline constexpr std::size_t max_element_count = PTRDIFF_MAX / 16;
[[noreturn]] void throw_invalid_buffer(CallKind kind, std::string_view role, ConstBuffer buffer);

/// Returns the bytes of `buffer`, or throws if it is invalid. `role` names it in the error.
inline ConstBytes get_checked_bytes(CallKind kind, std::string_view role,
                                    const ConstBuffer& buffer) {
  if (static_cast<int>(buffer.type) >= data_type_count || buffer.count > max_element_count ||
      (buffer.data == nullptr && buffer.count != 0)) {
    throw_invalid_buffer(kind, role, buffer);
  }
  return {static_cast<const std::byte*>(buffer.data), buffer.bytes()};
}

inline Bytes to_writable(ConstBytes bytes) {
  return {const_cast<std::byte*>(bytes.data()), bytes.size()};
}

void check_rank(CallKind kind, std::string_view role, int rank, int size);

class Call final : public Collective {
 public:
  Call(Communicator* owner, const Topology& topology, Tree& tree, CallKind kind);

  /// Validates and sets the arguments that call_table lists for `Kind`. A per-rank input or output
  /// is either one buffer to split evenly, or a span of buffers.
  template <CallKind Kind, class Input, class Output>
  void set_arguments(const Input& input, const Output& output, int root = no_root,
                     const Reduction& reduction = {}) {
    constexpr CallDescriptor row = get_descriptor(Kind);
    static_assert(row.input != Shape::none && row.output != Shape::none);
    static_assert(!is_root_only(row.input) || !is_root_only(row.output));
    // Start with a buffer that every rank has, if possible an unsplit one: the lesser Shape.
    constexpr bool output_first = row.output < row.input;
    const auto count = output_first ? add_output(output, row.output) : add_input(input, row.input);
    if (!is_rooted(Kind) || set_root(root)) {
      check_counts_match(output_first ? add_input(input, row.input) : count,
                         output_first ? count : add_output(output, row.output));
    }
    if constexpr (is_reduction(Kind)) set_reduction(reduction);
    if constexpr (row.extent == Extent::count) {
      set_extent(count);
      if constexpr (std::ranges::range<Input>) set_extent(input);
      if constexpr (std::ranges::range<Output>) set_extent(output);
    }
  }

  /// Returns whether `rank` is the local rank.
  bool set_root(int rank);
  void set_input(const ConstBuffer& data);
  void set_output(const Buffer& data);
  // These set one block per rank, and return the element count of this rank's block.
  std::size_t set_split_input(const ConstBuffer& data) { return add_input(data, Shape::per_rank); }
  std::size_t set_split_output(const Buffer& data) { return add_output(data, Shape::per_rank); }
  std::size_t set_inputs(std::span<const ConstBuffer> buffers);
  std::size_t set_outputs(std::span<const Buffer> buffers);
  /// Call after setting the buffers.
  void set_reduction(const Reduction& reduction);

  /// Throws unless this rank's input and output, or its blocks of them, have the same count.
  void check_counts_match(std::size_t input_count, std::size_t output_count) const;
  /// Sets the sizes that all ranks must match: one count, or those of all `blocks`. Otherwise each
  /// pair of ranks compares the size of its transfer.
  void set_extent(std::size_t count);
  template <class Void>
  void set_extent(std::span<const BasicBuffer<Void>> blocks);
  /// Mixes `layout` into the extent. Call after set_extent().
  void set_layout(std::uint64_t layout);

  /// Call after setting all arguments.
  void finalize();
  /// Call after finalize(). See Staging::try_use_segments().
  void offer_segments(Staging& hooks);
  Task run(Step& step) override;

 private:
  // These return the element count of this rank's block.
  std::size_t add_input(const ConstBuffer& data, Shape shape) {
    set_input(data);
    if (!is_per_rank(shape)) return data.count;
    return split_evenly("input", data.count, args_.input.block_bytes);
  }
  std::size_t add_output(const Buffer& data, Shape shape) {
    set_output(data);
    if (!is_per_rank(shape)) return data.count;
    return split_evenly("output", data.count, args_.output.block_bytes);
  }
  std::size_t add_input(std::span<const ConstBuffer> list, Shape) { return set_inputs(list); }
  std::size_t add_output(std::span<const Buffer> list, Shape) { return set_outputs(list); }
  ConstBytes check_buffer(std::string_view role, const ConstBuffer& buffer);
  std::size_t split_evenly(std::string_view role, std::size_t count, std::size_t& block_bytes);
  template <class Void, class Byte>
  std::size_t set_blocks(std::string_view role, std::span<const BasicBuffer<Void>> buffers,
                         BlockList<Byte>& list);
  void check_quantized(const Reduction& reduction) const;
  [[nodiscard]] bool overlaps_out_of_place() const;
  void copy_input();

  CollectiveArgs args_;
  bool has_type_ = false;
  InputCopy input_copy_;
};

}  // namespace unisono
