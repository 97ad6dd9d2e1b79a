// A collective that works directly on the buffers that the ranks of a host export to each other.
//
// A rank that exports its buffers sends the handle to all others, and waits for a frame from each.
// A rank that cannot export starts the ordinary algorithm, whose first chunk rejects the export.
// So ordinary calls have no overhead, and all ranks choose the same algorithm.
#pragma once

#include "collectives/collectives.hpp"
#include "collectives/selection.hpp"

namespace unisono {

class ZeroCopyCall {
 public:
  /// Selects the exported input or output.
  using Side = std::uint64_t ExportHandle::*;

  /// A fast check, which may give false positives.
  static bool can_export(Step& step, const CollectiveArgs& args) {
    if (!selection::allows_zero_copy(args.topology.all_ranks, args.signature, args.call.bytes))
      return false;
    const BufferExporter* exporter = find_exporter(step);
    return exporter != nullptr && !args.input.buffer.empty() && !args.stages_segments &&
           exporter->can_export(args.input.buffer);
  }
  /// Whether this rank can read an export without exporting anything itself.
  static bool can_import(Step& step) {
    BufferExporter* exporter = find_exporter(step);
    return exporter != nullptr && exporter->can_import();
  }

  /// Stages all buffers of `args`. Requires can_export() or can_import().
  ZeroCopyCall(Step& step, const CollectiveArgs& args);
  ZeroCopyCall(const ZeroCopyCall&) = delete;
  ZeroCopyCall& operator=(const ZeroCopyCall&) = delete;
  ~ZeroCopyCall() {
    if (handle_) exporter_.revoke_export();
  }

  /// Exports the input and, unless it is empty, `output`. Then sends the handle to all peers.
  static Task export_buffers(Step& step, ZeroCopyCall& self, Bytes output = {});
  /// Like export_buffers(). Then waits for a frame from each peer, and ends the export unless all
  /// of them are handles.
  static Task exchange_handles(Step& step, ZeroCopyCall& self, Bytes output = {});
  [[nodiscard]] bool is_exported() const { return handle_.has_value(); }
  /// Whether reduce() also writes the peers' exported outputs.
  [[nodiscard]] bool writes_outputs() const { return exports_output_ && exporter_.allows_writes(); }

  /// Reduces all ranks' inputs at `offset` into `local_output`.
  static Task reduce(Step& step, ZeroCopyCall& self, std::size_t offset, Bytes local_output);
  /// Copies from `offset` in a buffer of `rank` to `local_output`.
  static Task copy(Step& step, ZeroCopyCall& self, int rank, Side side, std::size_t offset,
                   Bytes local_output);
  /// Completes once every rank has called it.
  static Task synchronize(Step& step);
  /// Call once no peer will access the buffers again.
  void release_export() {
    exporter_.release_export();
    handle_.reset();
  }

 private:
  static BufferExporter* find_exporter(Step& step) {
    return step.get_context().get_router().get_transport().get_exporter();
  }

  /// Calls `process(offset, block)` for each block of `local_output`, unless one of `ranks` revokes
  /// its export. In that case the group fails.
  template <class Process>
  static Task process_blocks(Step& step, ZeroCopyCall& self, Ranks ranks, std::size_t offset,
                             Bytes local_output, Process process);
  /// A rank that has revoked its export, or -1.
  [[nodiscard]] int find_revoking_rank(Ranks ranks) const;
  std::byte* get_peer_buffer(int rank, Side side, std::size_t offset, std::size_t size);
  void reduce_block(std::size_t offset, Bytes local_output);

  Step& step_;
  const CollectiveArgs& args_;
  GroupContext& context_;
  BufferExporter& exporter_;
  bool exports_output_ = false;
  std::optional<ExportHandle> handle_;  // Set while the buffers are exported.
};

}  // namespace unisono
