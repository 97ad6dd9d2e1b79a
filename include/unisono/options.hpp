// Settings of a group, and of a single call.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace unisono {

enum class TransportChoice : std::uint8_t {
  automatic,  ///< Shared memory within a host, TCP between hosts.
  tcp,        ///< TCP everywhere.
};

struct Options {
  /// The timeout of the group's initialization, and of each of its operations.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  /// If unset, UNISONO_TRANSPORT selects the transport.
  std::optional<TransportChoice> transport = std::nullopt;
  /// Called about 40 times per second on a waiting thread, with no lock held, to handle Ctrl-C. An
  /// exception that it throws propagates to the caller; a blocking call first aborts the group.
  std::function<void()> check_interrupt = nullptr;
  /// Whether an unreachable rank fails initialization, rather than the first call that needs it.
  bool require_links = true;
};

/// Hooks that run in the group's operation order, for example to pack a strided array. The object
/// lives until the operation completes, so it can own the buffers. The methods run on the thread
/// that advances the group, and block all groups of this rank while they run. They must not call
/// into the library.
class Staging {
 public:
  virtual ~Staging() = default;
  /// Called after all earlier collectives have completed, before the buffers are read.
  virtual void before() = 0;
  /// Called on success, before the completion is visible to any thread.
  virtual void after() = 0;

  /// Whether staging is slow enough to benefit from pipelining. If so, an asynchronous call never
  /// runs it on the calling thread, and a collective also calls reach() and produced().
  [[nodiscard]] virtual bool is_slow() const { return false; }
  /// Called before the collective accesses `bytes` of an input or output. Exception: an input that
  /// overlaps an output without being in place is read entirely at the start.
  virtual void reach(std::span<const std::byte> /*bytes*/) {}
  /// Called when `bytes` of an output are final. Each byte is reported at most once, or never.
  virtual void produced(std::span<const std::byte> /*bytes*/) {}

  /// Called first, on the calling thread, for a large all_reduce, broadcast or reduce in place.
  /// If it returns true, the call never accesses `buffer`. It works on one segment
  /// at a time instead, between begin_segment() and end_segment(). Not called if is_slow().
  virtual bool try_use_segments(std::span<const std::byte> /*buffer*/) { return false; }
  /// Returns the memory that replaces `size` bytes from `offset` in the buffer.
  virtual std::byte* begin_segment(std::size_t /*offset*/, std::size_t /*size*/) { return nullptr; }
  virtual void end_segment(std::size_t /*offset*/, std::size_t /*size*/) {}
};

/// Returns memory for a message of `size` bytes, or throws, which fails the group. It runs on the
/// thread that advances the group, and must not call into the library.
using Allocator = std::function<std::byte*(std::size_t size)>;

/// The CallOptions::format of serialized objects.
inline constexpr std::uint32_t serialized_format = 1;
/// The CallOptions::format of the all_gather in Group::split().
inline constexpr std::uint32_t split_format = 2;
inline constexpr int format_bit_count = 20;

class Work;

struct CallOptions {
  /// Return immediately. The buffers must stay valid until the Work is done.
  bool async = false;
  /// Overrides the group's timeout.
  std::optional<std::chrono::milliseconds> timeout = std::nullopt;
  std::shared_ptr<Staging> staging = nullptr;
  /// A Group::fence() of the same group. This collective is inserted before it.
  const Work* ahead_of = nullptr;
  /// For an all_reduce, all_gather or reduce_scatter of several arrays packed into one buffer: a
  /// checksum of their sizes, which must be equal on all ranks.
  std::uint64_t layout = 0;
  /// For an asynchronous send or receive: the timeout starts at the first Work::wait(), or when the
  /// group closes, rather than at the call. done(), then() and a finite wait_for() do not start it.
  bool timeout_starts_at_wait = false;
  /// For a receive: a message smaller than the buffer fills its start, and leaves the rest
  /// unchanged.
  bool allows_shorter_message = false;
  /// For an asynchronous call: throw if an argument is invalid, but start nothing and access no
  /// buffer.
  bool validates_only = false;
  /// For a collective on bytes that no DataType describes: a checksum of their format, which must
  /// be equal on all ranks. Only the lowest format_bit_count bits are compared.
  std::uint32_t format = 0;
};

/// For Group::agree() and Group::shrink(). All ranks must pass the same values.
struct VoteOptions {
  /// Ranks to exclude, even if they are alive. They are not awaited, and must not make the call.
  std::vector<int> without = {};
  /// How long after the group's failure a live rank may take to vote before it is excluded. A vote
  /// that waits this long in a healthy group first fails the group. Default: the group's timeout.
  std::optional<std::chrono::milliseconds> timeout = std::nullopt;
  /// Continue without a majority, although the unreachable ranks may continue as another group.
  bool allow_minority = false;
};

/// The last argument of an asynchronous call.
inline const CallOptions async{.async = true};

}  // namespace unisono
