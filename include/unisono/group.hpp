// A set of ranks and the operations among them.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "unisono/error.hpp"
#include "unisono/export.hpp"
#include "unisono/options.hpp"
#include "unisono/store.hpp"
#include "unisono/types.hpp"
#include "unisono/work.hpp"

namespace unisono {

class GroupState;

/// Every rank must make the same collective calls in the same order, blocking or not, and they run
/// in that order. Sends and receives run concurrently with them. All methods are thread-safe.
///
/// An invalid argument throws immediately, without side effects. Any other error fails the group on
/// all ranks. shrink() then creates a new group of the surviving ranks.
///
/// The plain forms split a buffer into size() equal blocks. The `_v` forms take one buffer per
/// rank, of any size and at any address. Inputs may overlap outputs.
class UNISONO_EXPORT Group {
 public:
  /// Performs the rendezvous through `store`. If `size` is 1, uses neither the store nor a socket.
  Group(Store& store, int rank, int size, const Options& options = {});
  /// Joins the job of the launcher that started this process (see Rendezvous). Without a launcher,
  /// the group has size 1.
  static Group from_environment(const Options& options = {});

  Group(Group&& other) noexcept;
  Group& operator=(Group&& other) noexcept;
  /// Closes the group. During stack unwinding, cancels its pending operations first. Passes an
  /// error of close() to fail_at_exit().
  ~Group();

  /// Creates the group of `ranks`, numbered in that order. Only its members call this, and it does
  /// not block. Subgroups with equal `ranks` and `name` are matched in order of creation. The
  /// result shares this group's connections, memory and threads, and may outlive this group.
  [[nodiscard]] Group subgroup(std::span<const int> ranks, std::string_view name = {}) const;
  /// A blocking collective that creates a subgroup for each `color`, ordered by `key` and then by
  /// rank. A rank without a color gets no group.
  [[nodiscard]] std::optional<Group> split(std::optional<int> color, int key = 0);

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// "shm", "tcp", "shm+tcp", or "none" in a group of one.
  [[nodiscard]] std::string_view transport() const;
  /// The route to `rank`: "shm", "tcp to 10.0.0.2, the only route", or "none" if not connected yet.
  [[nodiscard]] std::string route(int rank) const;
  /// The error that failed the group, if any.
  [[nodiscard]] std::optional<Error> error() const;
  void set_timeout(std::chrono::milliseconds timeout);

  /// Allocates `size` uninitialized bytes that the other ranks on this host can access directly, or
  /// private memory if that is not possible. The call is not collective, and the memory may outlive
  /// the group. all_reduce, reduce_scatter and all_gather are faster if all ranks' inputs are in
  /// such memory, and broadcast if the root's is.
  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t size) const;
  /// The offset by which the other ranks on this host can map `memory`, a part of a block from
  /// allocate(). Unset if they cannot.
  [[nodiscard]] std::optional<std::uint64_t> export_memory(std::span<const std::byte> memory) const;
  /// Maps `size` bytes that `rank` has exported at `offset`. Returns null if that is not possible.
  /// The caller synchronizes the accesses, for example with barrier().
  [[nodiscard]] std::shared_ptr<std::byte> import_memory(int rank, std::uint64_t offset,
                                                         std::size_t size) const;

  Work all_reduce(const Buffer& data, const Reduction& reduction = {},
                  const CallOptions& call = {});
  Work all_reduce(const ConstBuffer& input, const Buffer& output, const Reduction& reduction = {},
                  const CallOptions& call = {});
  /// `output` is ignored on ranks other than `root`.
  Work reduce(const ConstBuffer& input, const Buffer& output, int root,
              const Reduction& reduction = {}, const CallOptions& call = {});
  Work broadcast(const Buffer& data, int root, const CallOptions& call = {});
  /// `input` is ignored on ranks other than `root`.
  Work broadcast(const ConstBuffer& input, const Buffer& output, int root,
                 const CallOptions& call = {});

  Work all_gather(const ConstBuffer& input, const Buffer& output, const CallOptions& call = {});
  Work all_gather_v(const ConstBuffer& input, std::span<const Buffer> outputs,
                    const CallOptions& call = {});
  /// The output is ignored on ranks other than `root`.
  Work gather(const ConstBuffer& input, const Buffer& output, int root,
              const CallOptions& call = {});
  Work gather_v(const ConstBuffer& input, std::span<const Buffer> outputs, int root,
                const CallOptions& call = {});
  /// The input is ignored on ranks other than `root`.
  Work scatter(const ConstBuffer& input, const Buffer& output, int root,
               const CallOptions& call = {});
  Work scatter_v(std::span<const ConstBuffer> inputs, const Buffer& output, int root,
                 const CallOptions& call = {});
  Work reduce_scatter(const ConstBuffer& input, const Buffer& output,
                      const Reduction& reduction = {}, const CallOptions& call = {});
  Work reduce_scatter_v(std::span<const ConstBuffer> inputs, const Buffer& output,
                        const Reduction& reduction = {}, const CallOptions& call = {});
  Work all_to_all(const ConstBuffer& input, const Buffer& output, const CallOptions& call = {});
  Work all_to_all_v(std::span<const ConstBuffer> inputs, std::span<const Buffer> outputs,
                    const CallOptions& call = {});
  /// Rank r gets the reduction of the inputs of ranks 0 to r. Neither form of scan supports the
  /// average or the pre-multiplied sum.
  Work scan(const ConstBuffer& input, const Buffer& output, ReduceOp op = ReduceOp::sum,
            const CallOptions& call = {});
  /// Rank r gets the reduction of the inputs of ranks 0 to r - 1. Rank 0's output is unchanged.
  Work exclusive_scan(const ConstBuffer& input, const Buffer& output, ReduceOp op = ReduceOp::sum,
                      const CallOptions& call = {});
  Work barrier(const CallOptions& call = {});

  /// Reserves a position in the order of collectives. Later collectives wait for Work::lift(),
  /// unless their CallOptions::ahead_of is this fence. The call is not collective. It lets a
  /// callback issue its collectives at the same position on every rank. `timeout` overrides the
  /// group's.
  Work fence(const Work* ahead_of = nullptr,
             std::optional<std::chrono::milliseconds> timeout = std::nullopt);
  /// Whether another rank is known to have started a collective that this rank has not. That
  /// becomes known when it sends data to this rank, or has waited 200 ms for it.
  [[nodiscard]] bool is_behind() const;

  /// A receive gets the oldest message that it matches. A send may block until it is received.
  Work send(const ConstBuffer& data, int destination, int tag = 0, const CallOptions& call = {});
  /// The size of `data` in bytes must equal that of the message, unless the call sets
  /// CallOptions::allows_shorter_message. `source` may be any_source, and `tag` any_tag.
  Work receive(const Buffer& data, int source, int tag = 0, const CallOptions& call = {});
  /// A concurrent send and receive, whose buffers may overlap. It cannot be asynchronous. Returns
  /// the Work of the receive. `destination` and `source` may be no_rank.
  Work send_receive(const ConstBuffer& input, int destination, const Buffer& output, int source,
                    int send_tag = 0, int receive_tag = 0, const CallOptions& call = {});
  /// Waits for a message that no pending receive matches, without receiving it. The Work has its
  /// source, tag and size.
  Work probe(int source = any_source, int tag = any_tag, const CallOptions& call = {});
  /// Like probe(), but returns no Work if no such message has arrived.
  [[nodiscard]] std::optional<Work> try_probe(int source = any_source, int tag = any_tag);

  /// Sends the concatenation of `parts` as one message. Only receive_serialized() accepts it.
  Work send_serialized(std::span<const ConstBuffer> parts, int destination, int tag = 0,
                       const CallOptions& call = {});
  /// Receives a message of any size from send_serialized(), into memory from `allocate`.
  Work receive_serialized(const Allocator& allocate, int source, int tag = 0,
                          const CallOptions& call = {});
  Work send_receive_serialized(std::span<const ConstBuffer> parts, int destination,
                               const Allocator& allocate, int source, int send_tag = 0,
                               int receive_tag = 0, const CallOptions& call = {});

  /// Returns whether every surviving rank passed true for `ok`. All get the same result, even if
  /// the group has failed or ranks exit during the call, so it can decide whether to commit a step.
  /// Throws on a rank that was excluded or is in a minority. It is ordered like a collective.
  bool agree(bool ok, const VoteOptions& options = {});
  /// Creates the group of the surviving ranks, in their current order. They decide the membership
  /// as in agree(), without the store. A rank that exits during the call may be included: the new
  /// group then fails immediately, and can be shrunk again. This group fails; others are
  /// unaffected.
  [[nodiscard]] Group shrink(const VoteOptions& options = {});
  /// Creates a group of these ranks, followed by processes that call join() on the same `store`:
  /// `join_count` of them or, if unset, all that are waiting, possibly none. Every rank must call
  /// it. It throws on all surviving ranks or on none. This group stays usable.
  [[nodiscard]] Group grow(Store& store, std::optional<int> join_count = std::nullopt);
  /// Blocks until a grow() on the same `store` admits this process.
  static Group join(Store& store, const Options& options = {});
  /// For each rank, its rank in the group on which subgroup(), shrink() or grow() was called, or -1
  /// if it was admitted by grow(). Empty for a group that was created in any other way.
  [[nodiscard]] std::vector<int> parent_ranks() const;

  /// Fails all pending and later operations on all ranks. shrink() is still possible.
  void abort();
  /// Like abort(), with the kind, rank and message of `cause`.
  void abort(const Error& cause);
  /// Completes pending collectives and sends, cancels unmatched receives, and leaves the group.
  /// Then throws if the ranks made different calls and no earlier call has reported that.
  void close();

 private:
  explicit Group(std::unique_ptr<GroupState> state);

  std::unique_ptr<GroupState> state_;
};

}  // namespace unisono
