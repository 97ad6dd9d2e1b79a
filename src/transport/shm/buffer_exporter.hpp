// An importer publishes the offset that it is about to write, and then checks that the export is
// valid. An owner revokes the export, and then waits for writes in progress. If a write does not
// finish, its process is suspended, so the owner replaces those pages with private ones.
#pragma once

#include <new>
#include <utility>

#include "os/cpu.hpp"
#include "transport/shm/heap.hpp"
#include "transport/shm/segment.hpp"

namespace unisono::shm {

class ShmBufferExporter final : public BufferExporter {
 public:
  struct Peer {
    std::unique_ptr<os::SparseMemory> heap;
    const Control* control = nullptr;  // Null unless the peer is local.
    const Link* link = nullptr;
  };

  ShmBufferExporter(std::shared_ptr<Heap> heap, Control& control, std::vector<Peer> peers)
      : heap_(std::move(heap)), control_(control), peers_(std::move(peers)) {}

  bool can_export(ConstBytes input) const override { return heap_->may_contain(input.data()); }
  bool can_import() override {
    const auto map_heap = [](const Peer& peer) {
      return peer.control == nullptr || (peer.heap && peer.heap->map() != nullptr);
    };
    if (!are_heaps_mapped_) are_heaps_mapped_ = std::ranges::all_of(peers_, map_heap);
    return *are_heaps_mapped_;
  }
  bool allows_writes() const override { return os::SparseMemory::can_make_private; }
  std::optional<ExportHandle> export_buffers(ConstBytes input, Bytes output) override {
    if (!can_import() || exported_output_) return std::nullopt;
    const auto input_offset = heap_->find_offset(input);
    const auto output_offset =
        output.empty() || output.data() == input.data() ? input_offset : heap_->find_offset(output);
    if (!input_offset || !output_offset) return std::nullopt;
    exported_output_ = allows_writes() ? output : Bytes();
    return ExportHandle{*input_offset, *output_offset,
                        control_.revocation_count.load(std::memory_order_relaxed)};
  }
  void release_export() override { exported_output_.reset(); }
  void revoke_export() override {
    ++control_.revocation_count;
    const Bytes output = std::exchange(exported_output_, std::nullopt).value_or(Bytes());
    const Instant deadline = deadline_after(write_timeout);
    for (const Peer& peer : peers_) {
      if (peer.control == nullptr || peer.link->has_exited()) continue;
      const std::uint64_t start = peer.control->write_position;
      const auto is_writing = [&] { return start != 0 && peer.control->write_position == start; };
      while (is_writing() && Clock::now() < deadline) os::yield_thread();
      if (is_writing()) heap_->make_private(slice(output, start - 1, max_write_bytes));
    }
  }
  std::byte* get_peer_buffer(int peer, std::uint64_t offset, std::size_t size) override {
    os::SparseMemory& heap = *peers_[peer].heap;
    if (!heap.commit(offset + size)) throw std::bad_alloc();
    return heap.map() + offset;
  }
  std::byte* map_peer_buffer(int peer, std::uint64_t offset, std::size_t size) override {
    constexpr std::size_t capacity = os::SparseMemory::capacity;
    os::SparseMemory* heap = peers_[peer].heap.get();
    if (heap == nullptr || offset > capacity || size > capacity - offset) return nullptr;
    return heap->map() != nullptr && heap->commit(offset + size) ? heap->map() + offset : nullptr;
  }
  void begin_writing(std::size_t offset) override { control_.write_position = offset + 1; }
  void end_writing() override { control_.write_position.exchange(0); }
  bool is_export_valid(int peer, const ExportHandle& handle) const override {
    return peers_[peer].control->revocation_count == handle.revocation_count;
  }

 private:
  // A running process writes max_write_bytes in microseconds.
  static constexpr Millis write_timeout{20};

  std::shared_ptr<Heap> heap_;
  Control& control_;
  std::vector<Peer> peers_;
  std::optional<bool> are_heaps_mapped_;  // Unset until the first import or export.
  std::optional<Bytes> exported_output_;
};

}  // namespace unisono::shm
