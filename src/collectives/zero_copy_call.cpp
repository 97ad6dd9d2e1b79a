#include "collectives/zero_copy_call.hpp"

namespace unisono {

ZeroCopyCall::ZeroCopyCall(Step& step, const CollectiveArgs& args)
    : step_(step), args_(args), context_(step.get_context()), exporter_(*find_exporter(step)) {
  args.stage_all_buffers(step);
}

Task ZeroCopyCall::export_buffers(Step& step, ZeroCopyCall& self, Bytes output) {
  self.exports_output_ = !output.empty();
  self.handle_ = self.exporter_.export_buffers(self.args_.input.buffer, output);
  if (!self.handle_) co_return;
  FrameHeader header = step.get_header();
  header.size = sizeof(ExportHandle);
  const auto* payload = reinterpret_cast<const std::byte*>(&*self.handle_);
  for (const int rank : self.args_.topology.all_ranks.other_ranks) {
    Flow& flow = self.context_.get_flow(rank);
    step.watch_flow(flow, Step::Event::writable);
    co_await step;
    flow.try_send(FrameKind::buffer_export, header, payload);
  }
}

Task ZeroCopyCall::exchange_handles(Step& step, ZeroCopyCall& self, Bytes output) {
  co_await export_buffers(step, self, output);
  for (const int rank : self.args_.topology.all_ranks.other_ranks) {
    if (!self.handle_) break;
    Flow& flow = self.context_.get_flow(rank);
    step.watch_flow(flow, Step::Event::readable);
    co_await step;
    if (!step.has_export_handle(flow)) self.release_export();
  }
}

int ZeroCopyCall::find_revoking_rank(Ranks ranks) const {
  for (const int rank : ranks) {
    const Flow& flow = context_.get_flow(rank);
    if (!exporter_.is_export_valid(flow.peer, flow.export_handle)) return rank;
  }
  return -1;
}

std::byte* ZeroCopyCall::get_peer_buffer(int rank, Side side, std::size_t offset,
                                         std::size_t size) {
  const Flow& flow = context_.get_flow(rank);
  return exporter_.get_peer_buffer(flow.peer, flow.export_handle.*side + offset, size);
}

template <class Process>
Task ZeroCopyCall::process_blocks(Step& step, ZeroCopyCall& self, Ranks ranks, std::size_t offset,
                                  Bytes local_output, Process process) {
  constexpr std::size_t block_bytes = BufferExporter::max_write_bytes;
  int revoking_rank = -1;
  for (std::size_t done = 0; done < local_output.size() && revoking_rank < 0; done += block_bytes) {
    if (done != 0) co_await step.yield_turn();
    self.exporter_.begin_writing(offset + done);
    if (self.find_revoking_rank(ranks) < 0)
      process(offset + done, slice(local_output, done, block_bytes));
    self.exporter_.end_writing();
    revoking_rank = self.find_revoking_rank(ranks);  // A revocation invalidates what was read.
  }
  // The group has failed on that rank, which sends at most one chunk before its revoke frame.
  for (int chunk_count = 0; revoking_rank >= 0 && chunk_count < 2; ++chunk_count) {
    step.receive(revoking_rank, {});
    co_await step;
  }
}

void ZeroCopyCall::reduce_block(std::size_t offset, Bytes local_output) {
  const std::size_t size = local_output.size();
  const Team& team = args_.topology.all_ranks;
  const auto inputs = step_.get_operands();
  inputs[team.index] = args_.input.buffer.data() + offset;
  for (const int rank : team.other_ranks)
    inputs[rank] = get_peer_buffer(rank, &ExportHandle::input_offset, offset, size);
  const auto get_output = [&](int distance) {
    return get_peer_buffer(team.get_rank_at(distance), &ExportHandle::output_offset, offset, size);
  };
  const bool writes = writes_outputs();
  step_.compute(args_.signature.op,
                {inputs, local_output.data(), size, static_cast<double>(team.size()),
                 writes ? get_output(1) : nullptr});
  for (int distance = 2; writes && distance < team.size(); ++distance)
    step_.copy(get_output(distance), local_output.data(), size);
}

Task ZeroCopyCall::reduce(Step& step, ZeroCopyCall& self, std::size_t offset, Bytes local_output) {
  return process_blocks(
      step, self, self.args_.topology.all_ranks.other_ranks, offset, local_output,
      [&self](std::size_t block_offset, Bytes block) { self.reduce_block(block_offset, block); });
}

Task ZeroCopyCall::copy(Step& step, ZeroCopyCall& self, int rank, Side side, std::size_t offset,
                        Bytes local_output) {
  return process_blocks(
      step, self, self.args_.topology.all_ranks.ranks[rank], offset, local_output,
      [&self, rank, side](std::size_t block_offset, Bytes block) {
        self.step_.copy(block.data(), self.get_peer_buffer(rank, side, block_offset, block.size()),
                        block.size(), self.args_.call.store_hint);
      });
}

Task ZeroCopyCall::synchronize(Step& step) {
  for (int rank = 0; rank < step.get_context().size(); ++rank) {
    if (rank == step.get_context().rank()) continue;
    step.send(rank, {});
    step.receive(rank, {});
  }
  co_await step;
}

}  // namespace unisono
