// The BufferExporter of a Simulation's rank.
#pragma once

#include <stdexcept>
#include <utility>

#include "support/simulation.hpp"
#include "transport/buffer_exporter.hpp"

namespace unisono::testing {

// All ranks share one address space, so an offset is an address.
class Simulation::SimulatedExporter final : public BufferExporter {
 public:
  explicit SimulatedExporter(Simulation& simulation) : simulation_(simulation) {}

  [[nodiscard]] bool can_export(ConstBytes /*input*/) const override { return true; }
  bool can_import() override { return true; }
  [[nodiscard]] bool allows_writes() const override { return simulation_.allows_export_writes_; }
  std::optional<ExportHandle> export_buffers(ConstBytes input, Bytes output) override {
    if (std::exchange(is_exported_, true)) throw std::logic_error("the last export has not ended");
    return ExportHandle{reinterpret_cast<std::uintptr_t>(input.data()),
                        reinterpret_cast<std::uintptr_t>(output.data()), revocation_count_};
  }
  void release_export() override { is_exported_ = false; }
  void revoke_export() override {
    is_exported_ = false;
    ++revocation_count_;
  }
  std::byte* get_peer_buffer(int peer, std::uint64_t offset, std::size_t size) override {
    if (!get_exporter(peer).is_exported_) throw std::logic_error("the peer's export has ended");
    simulation_.imported_bytes_ += size;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<std::byte*>(static_cast<std::uintptr_t>(offset));
  }
  // A write completes within one turn, so no revocation can overlap it.
  void begin_writing(std::size_t /*offset*/) override {}
  void end_writing() override {}
  [[nodiscard]] bool is_export_valid(int peer, const ExportHandle& handle) const override {
    return get_exporter(peer).revocation_count_ == handle.revocation_count;
  }

 private:
  [[nodiscard]] const SimulatedExporter& get_exporter(int peer) const {
    return static_cast<SimulatedExporter&>(*simulation_.get_transport(peer).get_exporter());
  }

  Simulation& simulation_;
  bool is_exported_ = false;
  std::uint64_t revocation_count_ = 0;
};

}  // namespace unisono::testing
