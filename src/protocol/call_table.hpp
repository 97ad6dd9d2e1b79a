// The table of collectives. It is in this layer because signatures need the kinds and names.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <utility>

// A row defines CallKind::NAME and its CallDescriptor, and declares the entry point
// collectives::NAME, which collectives/algorithms/NAME.cpp defines. The row index is sent on the
// wire: append, never reorder.
// clang-format off
#define UNISONO_COLLECTIVES(ROW)                                           \
  /*  name            input          output         reduction    extent */ \
  ROW(barrier,        none,          none,          none,        pairwise) \
  ROW(all_reduce,     single,        single,        quantizable, count)    \
  ROW(reduce,         single,        root_single,   exact,       count)    \
  ROW(broadcast,      root_single,   single,        none,        count)    \
  ROW(all_gather,     single,        per_rank,      none,        count)    \
  ROW(gather,         single,        root_per_rank, none,        pairwise) \
  ROW(scatter,        root_per_rank, single,        none,        pairwise) \
  ROW(reduce_scatter, per_rank,      single,        exact,       count)    \
  ROW(all_to_all,     per_rank,      per_rank,      none,        pairwise) \
  ROW(scan,           single,        single,        prefix,      count)    \
  ROW(exclusive_scan, single,        single,        prefix,      count)

namespace unisono {

#define UNISONO_KIND(name, ...) name,
enum class CallKind : std::uint8_t {
  UNISONO_COLLECTIVES(UNISONO_KIND) send, receive, probe, fence, agree };
#undef UNISONO_KIND

/// An input or output is one block, or one block per rank. Only the root has a `root_` buffer.
/// The order matters to is_root_only() and Call::set_arguments().
enum class Shape : std::uint8_t { none, single, per_rank, root_single, root_per_rank };

constexpr bool is_per_rank(Shape shape) {
  return shape == Shape::per_rank || shape == Shape::root_per_rank;
}
constexpr bool is_root_only(Shape shape) { return shape >= Shape::root_single; }

enum class ReductionMode : std::uint8_t { none, exact, quantizable, prefix };

/// The meaning of Signature::extent.
enum class Extent : std::uint8_t {
  count,     // The element count of a block.
  hash,      // A hash of uneven counts that every rank knows. Replaces `count` in a _v call.
  pairwise,  // The bytes of one transfer, which only its sender and receiver know.
};

struct CallDescriptor {
  std::string_view name;
  Shape input = Shape::none;
  Shape output = Shape::none;
  ReductionMode reduction = ReductionMode::none;
  Extent extent = Extent::pairwise;
};

#define UNISONO_DESCRIPTOR(name, input, output, reduction, extent) \
  {#name, Shape::input, Shape::output, ReductionMode::reduction, Extent::extent},
/// Indexed by CallKind. The last entry stands for any invalid kind in a peer's frame.
inline constexpr auto call_table = std::to_array<CallDescriptor>({
    UNISONO_COLLECTIVES(UNISONO_DESCRIPTOR)
    {"send"}, {"receive"}, {"probe"}, {"fence"}, {"agree"}, {"an unknown operation"}});
#undef UNISONO_DESCRIPTOR
// clang-format on

inline constexpr std::size_t collective_count = std::to_underlying(CallKind::send);
inline constexpr std::size_t call_kind_count = std::to_underlying(CallKind::agree) + 1;
static_assert(call_table.size() == call_kind_count + 1, "call_table must cover every CallKind");

constexpr const CallDescriptor& get_descriptor(CallKind kind) {
  return call_table[std::min<std::size_t>(std::to_underlying(kind), call_kind_count)];
}
constexpr std::string_view get_call_name(CallKind kind) { return get_descriptor(kind).name; }
constexpr bool is_collective(CallKind kind) { return kind < CallKind::send; }
constexpr bool is_reduction(CallKind kind) {
  return get_descriptor(kind).reduction != ReductionMode::none;
}
constexpr bool is_rooted(CallKind kind) {
  return is_root_only(get_descriptor(kind).input) || is_root_only(get_descriptor(kind).output);
}
/// Whether some ranks only send, and so complete without seeing another rank's signature.
constexpr bool is_one_directional(CallKind kind) {
  return is_rooted(kind) || get_descriptor(kind).reduction == ReductionMode::prefix;
}

}  // namespace unisono
