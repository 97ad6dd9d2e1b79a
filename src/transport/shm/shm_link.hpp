// A link through shared memory. Its socket carries no data: a byte on it wakes a sleeping peer.
// That lets a rank sleep on local and remote peers at once, in the same way on every system.
#pragma once

#include "transport/link_factory.hpp"
#include "transport/shm/core_separator.hpp"
#include "transport/shm/slot_pool.hpp"

namespace unisono::shm {

class ShmLink;

std::unique_ptr<LinkFactory> create_link_factory();

/// This rank's segment, and the state that its shared-memory links have in common.
class LocalSegment final : public SharedLinkState {
 public:
  /// `index` is this rank's index among the ranks of its host.
  LocalSegment(std::byte* segment, Layout layout, std::size_t index);

  /// Creates a link to local rank `index`. Neither object may be used once the other is destroyed.
  std::unique_ptr<ShmLink> create_link(std::byte* segment, std::size_t index);

  std::byte* reserve_slot(std::size_t size) override;
  void notify() override;
  bool prepare_to_sleep() override;
  void finish_sleep() override;
  void handle_yield(Instant now, bool has_switched) override {
    core_separator_.handle_yield(now, has_switched);
  }

 private:
  friend class ShmLink;

  bool reclaim_from_excluded();

  std::byte* segment_;
  Layout layout_;
  std::size_t index_;
  /// The limit on one peer's use of the pool, so that a stopped peer does not block the others.
  std::size_t max_bytes_per_peer_;
  SlotPool pool_;
  CoreSeparator core_separator_;
  std::vector<ShmLink*> links_;
  std::vector<ShmLink*> changed_links_;  // Those that have sent or released since notify().
  std::uint32_t sleep_id_ = 0;
  bool needs_capacity_ = false;  // A send has been blocked since the last sleep.
  bool has_collected_ = false;   // A peer has released a frame since the last sleep.
};

class ShmLink final : public SocketLink {
 public:
  static constexpr LinkCapabilities capabilities{.requires_slots = true,
                                                 .has_pair_slots = true,
                                                 .has_mapped_payloads = true,
                                                 .is_spinnable = true,
                                                 .is_synchronous = true};

  ShmLink(LocalSegment& local, std::byte* segment, std::size_t index);

  bool is_writable(std::size_t size) override;
  std::byte* get_pair_slot(std::size_t size) override {
    return owned_slot_count_ != 0 && size <= pair_slot_bytes_
               ? pair_slots_[owned_slots_[owned_slot_count_ - 1]]
               : nullptr;
  }
  void send(const FrameHeader& header, const std::byte* payload) override;
  bool flush() override { return true; }
  const FrameHeader* peek() override;
  const std::byte* peek_payload() override;
  bool receive_into(std::byte* payload) override;
  void release() override;
  std::byte* get_reusable_payload() override;
  bool is_intact() override;
  bool may_have_frames() override { return true; }
  void announce_notice() override { ++head_->notice_count; }
  bool are_notices_durable() override { return true; }
  std::uint32_t get_announced_notice_count() override { return peer_head_->notice_count; }
  void disconnect(std::string reason) override;
  void shut_down() override { disconnect("was disconnected by this rank"); }

 private:
  friend class LocalSegment;

  void handle_ready() override;
  [[nodiscard]] const Cell& get_head_cell() const { return peer_cells_[released_count_ & mask_]; }
  /// Frees the cells and slots that the peer has released. Returns false if there were none.
  bool collect_released();
  bool collect_released(std::uint32_t released);
  /// Frees the slots that the peer holds. If it resumes, is_intact() is false for them.
  void reclaim_slots();
  void mark_changed();
  void ring_doorbell();

  LocalSegment& local_;
  const std::byte* peer_segment_;
  LaneHead* head_;
  Cell* cells_;
  const LaneHead* peer_head_;
  const Cell* peer_cells_;
  std::uint32_t mask_;

  // Frame counters. They wrap around, so only their differences are meaningful.
  std::uint32_t sent_count_ = 0;
  std::uint32_t collected_count_ = 0;
  std::uint32_t released_count_ = 0;
  std::uint32_t released_since_send_ = 0;

  struct HeldSlot {
    std::uint32_t offset;
    std::uint32_t size;
  };
  std::array<HeldSlot, max_cells> held_slots_{};  // Indexed like cells_.
  std::size_t held_bytes_ = 0;
  std::array<std::byte*, 2 * pair_slots_per_rank> pair_slots_{};      // The lower rank's first.
  std::array<std::uint32_t, 2 * pair_slots_per_rank> owned_slots_{};  // The last read on top.
  std::size_t owned_slot_count_ = 0;
  std::size_t pair_slot_bytes_;
  std::uint32_t woken_sleep_state_ = 0;
  bool is_changed_ = false;
  bool sent_since_notify_ = false;
};

}  // namespace unisono::shm
