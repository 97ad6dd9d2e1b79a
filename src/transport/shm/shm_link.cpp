#include "transport/shm/shm_link.hpp"

#include <utility>

#include "kernels/copy.hpp"
#include "os/cpu.hpp"

namespace unisono::shm {
namespace {

constexpr std::chrono::microseconds store_drain_time{2};
// How long an excluded rank that does not answer keeps its slots, if others can still send.
constexpr Millis reclaim_delay{2000};
// This many frames with none in the opposite direction are a one-way stream.
constexpr std::uint32_t min_stream_frames = 4;
constexpr std::uint32_t stream_prefetch_distance = 3;  // In cells.
// The offset in Cell::payload of the cell's second 64-byte cache line.
constexpr std::size_t second_line_offset = 64 - offsetof(Cell, payload);

// An inline frame leaves a stale value in `pair_slot`.
bool is_in_pair_slot(const Cell& cell) {
  return cell.header.size > max_inline_bytes && cell.pair_slot != 0;
}

}  // namespace

LocalSegment::LocalSegment(std::byte* segment, Layout layout, std::size_t index)
    : segment_(segment),
      layout_(layout),
      index_(index),
      max_bytes_per_peer_(slot_pool_bytes / std::min<std::size_t>(layout.local_rank_count, 4)),
      pool_(layout.pool_offset, slot_pool_bytes),
      core_separator_(*reinterpret_cast<Control*>(segment)) {}

std::unique_ptr<ShmLink> LocalSegment::create_link(std::byte* segment, std::size_t index) {
  auto link = std::make_unique<ShmLink>(*this, segment, index);
  links_.push_back(link.get());
  core_separator_.add_peer(*reinterpret_cast<const Control*>(segment));
  return link;
}

std::byte* LocalSegment::reserve_slot(std::size_t size) {
  auto offset = pool_.reserve(size);
  if (!offset) {
    for (ShmLink* link : links_) link->collect_released();
    offset = pool_.reserve(size);
  }
  if (!offset && reclaim_from_excluded()) offset = pool_.reserve(size);
  if (offset) return segment_ + *offset;
  needs_capacity_ = true;
  return nullptr;
}

// The frames may belong to a group that still includes the excluded rank, and which then fails. So
// the delay is longer while the pool is only reduced, and not blocked.
bool LocalSegment::reclaim_from_excluded() {
  const auto will_free = [](ShmLink* link) { return link->held_bytes_ != 0 && !link->excluded_at; };
  const Millis delay = std::ranges::any_of(links_, will_free) ? reclaim_delay : response_timeout;
  bool has_reclaimed = false;
  for (ShmLink* link : links_) {
    if (link->held_bytes_ == 0 || !link->is_excluded_for(delay)) continue;
    link->reclaim_slots();
    has_reclaimed = true;
  }
  return has_reclaimed;
}

void LocalSegment::notify() {
  if (changed_links_.empty()) return;
  // A hardware fence would stall on the peer's cache. prepare_to_sleep() compensates.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  for (ShmLink* link : changed_links_) link->ring_doorbell();
  changed_links_.clear();
}

bool LocalSegment::prepare_to_sleep() {
  const bool needs_capacity = std::exchange(needs_capacity_, false);
  sleep_id_ = std::max(sleep_id_ + 2, 2U);
  reinterpret_cast<Control*>(segment_)->sleep_state.store(
      sleep_id_ | (needs_capacity ? Control::needs_capacity_flag : 0), std::memory_order_relaxed);
  // A peer may have just read the old sleep_state while its frame is still in its store buffer.
  // That drains in well under a microsecond; if it ever takes longer, the cost is one tick.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (const Instant end = Clock::now() + store_drain_time; Clock::now() < end;) os::pause_cpu();
  // A frame that was read after the blocked send may have freed capacity.
  if (std::exchange(has_collected_, false) && needs_capacity) return false;
  return std::ranges::none_of(links_, [&](ShmLink* link) {
    return link->peek() != nullptr || (needs_capacity && link->collect_released());
  });
}

void LocalSegment::finish_sleep() {
  reinterpret_cast<Control*>(segment_)->sleep_state.store(0, std::memory_order_relaxed);
}

ShmLink::ShmLink(LocalSegment& local, std::byte* segment, std::size_t index)
    : SocketLink(capabilities),
      local_(local),
      peer_segment_(segment),
      mask_(local.layout_.get_cell_count() - 1),
      pair_slot_bytes_(local.layout_.get_pair_slot_bytes()) {
  const Layout& layout = local.layout_;
  std::byte* lane = local.segment_ + layout.get_lane_offset(index);
  head_ = reinterpret_cast<LaneHead*>(lane);
  cells_ = reinterpret_cast<Cell*>(lane) + 1;
  const std::byte* peer_lane = segment + layout.get_lane_offset(local.index_);
  peer_head_ = reinterpret_cast<const LaneHead*>(peer_lane);
  peer_cells_ = reinterpret_cast<const Cell*>(peer_lane) + 1;
  for (std::uint32_t slot = 0; slot < pair_slots_.size(); ++slot) {
    const bool is_local = (slot < pair_slots_per_rank) == (local.index_ < index);
    std::byte* base = is_local ? local.segment_ + layout.get_pair_slots_offset(local.index_, index)
                               : segment + layout.get_pair_slots_offset(index, local.index_);
    pair_slots_[slot] = base + slot % pair_slots_per_rank * pair_slot_bytes_;
    if (is_local) owned_slots_[owned_slot_count_++] = slot;
  }
}

bool ShmLink::is_writable(std::size_t size) {
  const auto has_capacity = [&] {
    return sent_count_ - collected_count_ <= mask_ &&
           (size <= max_inline_bytes || held_bytes_ + size <= local_.max_bytes_per_peer_);
  };
  if (has_capacity() || (collect_released() && has_capacity())) return !is_disconnected();
  local_.needs_capacity_ = true;
  return false;
}

void ShmLink::send(const FrameHeader& header, const std::byte* payload) {
  Cell& cell = cells_[sent_count_ & mask_];
  if (header.size <= max_inline_bytes) {
    copy_bytes(cell.payload.data(), payload, header.size);
  } else if (payload == get_pair_slot(header.size)) {
    cell.pair_slot = owned_slots_[--owned_slot_count_] + 1;
  } else {
    cell.pair_slot = 0;
    const auto offset = static_cast<std::uint32_t>(payload - local_.segment_);
    held_slots_[sent_count_ & mask_] = {offset, header.size};
    held_bytes_ += header.size;
    local_.pool_.add_reader();
    cell.offset.store(offset, std::memory_order_relaxed);
  }
  cell.released = released_count_;
  cell.header = header;
  cell.stamp.store(++sent_count_, std::memory_order_release);  // Pairs with the load in peek().
  // Skip the next cell, which a waiting peer is already polling.
  os::prefetch_to_write(&cells_[(sent_count_ + 1) & mask_]);
  os::prefetch_to_write(&cells_[(sent_count_ + 1) & mask_].payload[second_line_offset]);
  released_since_send_ = 0;
  sent_since_notify_ = true;
  mark_changed();
}

const FrameHeader* ShmLink::peek() {
  const Cell& cell = get_head_cell();
  os::prefetch(&cell.payload[second_line_offset]);
  return cell.stamp.load(std::memory_order_acquire) == released_count_ + 1 ? &cell.header : nullptr;
}

const std::byte* ShmLink::peek_payload() {
  const Cell& cell = get_head_cell();
  if (cell.header.size <= max_inline_bytes) return cell.payload.data();
  if (is_in_pair_slot(cell)) return pair_slots_[cell.pair_slot - 1];
  return peer_segment_ + cell.offset.load(std::memory_order_relaxed);
}

bool ShmLink::is_intact() {
  const Cell& cell = get_head_cell();
  if (cell.header.size <= max_inline_bytes || cell.pair_slot != 0) return true;
  // Pairs with reclaim_slots(): a read that saw the slot's new contents precedes this load.
  std::atomic_thread_fence(std::memory_order_acquire);
  return cell.offset.load(std::memory_order_relaxed) != Cell::reclaimed;
}

void ShmLink::reclaim_slots() {
  for (std::uint32_t frame = collected_count_; frame != sent_count_; ++frame) {
    const HeldSlot slot = std::exchange(held_slots_[frame & mask_], {});
    if (slot.size == 0) continue;
    cells_[frame & mask_].offset.store(Cell::reclaimed, std::memory_order_relaxed);
    local_.pool_.remove_reader(slot.offset);
  }
  held_bytes_ = 0;
  std::atomic_thread_fence(std::memory_order_seq_cst);  // It also orders streaming stores.
}

bool ShmLink::receive_into(std::byte* payload) {
  if (payload != nullptr) kernels::copy(payload, peek_payload(), get_head_cell().header.size);
  return true;
}

void ShmLink::release() {
  const Cell& cell = get_head_cell();
  if (is_in_pair_slot(cell)) owned_slots_[owned_slot_count_++] = cell.pair_slot - 1;
  collect_released(cell.released);
  const bool is_inline = cell.header.size <= max_inline_bytes;
  ++released_count_;
  if (++released_since_send_ >= min_stream_frames) {
    // In a one-way stream the sender runs ahead. Once the ring is full it polls the counter, so
    // that each store to it is a cache miss. Deferring one withholds under a quarter of the cells.
    const Cell& later_cell = peer_cells_[(released_count_ + stream_prefetch_distance) & mask_];
    os::prefetch(&later_cell);
    os::prefetch(&later_cell.payload[second_line_offset]);
    if (is_inline && (released_count_ & mask_ / 4) != 0) return;
  }
  // Pairs with the load in collect_released(): these reads precede the peer's next write.
  head_->released.store(released_count_, std::memory_order_release);
  mark_changed();
}

std::byte* ShmLink::get_reusable_payload() {
  return is_in_pair_slot(get_head_cell()) ? pair_slots_[get_head_cell().pair_slot - 1] : nullptr;
}

bool ShmLink::collect_released() {
  return sent_count_ != collected_count_ &&
         collect_released(peer_head_->released.load(std::memory_order_acquire));
}

bool ShmLink::collect_released(std::uint32_t released) {
  if (static_cast<std::int32_t>(released - collected_count_) <= 0) return false;
  for (; collected_count_ != released; ++collected_count_) {
    const HeldSlot slot = std::exchange(held_slots_[collected_count_ & mask_], {});
    if (slot.size != 0) local_.pool_.remove_reader(slot.offset);
    held_bytes_ -= slot.size;
  }
  local_.has_collected_ = true;
  return true;
}

void ShmLink::mark_changed() {
  if (!std::exchange(is_changed_, true)) local_.changed_links_.push_back(this);
}

void ShmLink::ring_doorbell() {
  is_changed_ = false;
  const bool has_sent = std::exchange(sent_since_notify_, false);
  const auto sleep_state =
      reinterpret_cast<const Control*>(peer_segment_)->sleep_state.load(std::memory_order_relaxed);
  if (sleep_state == 0 || sleep_state == woken_sleep_state_ || !connection_) return;
  if (!has_sent && (sleep_state & Control::needs_capacity_flag) == 0) return;
  woken_sleep_state_ = sleep_state;
  // A full socket already has wake-ups pending, and the next read reports a broken one.
  std::ignore = connection_->get_socket().send(to_bytes("!"));
}

void ShmLink::handle_ready() {
  std::array<std::byte, 64> wake_ups{};
  const auto result = connection_->get_socket().receive(wake_ups);
  if (result) return connection_->set_interest(os::Interest::read);
  // If only the socket has failed, this keeps a running peer from counting this rank as exited.
  announce_notice();
  has_exited_ = os::is_closed_by_peer(result.error());
  if (!has_exited_) reclaim_slots();
  disconnect(has_exited_ ? "exited" : describe_failure(result.error()));
}

void ShmLink::disconnect(std::string reason) {
  SocketLink::disconnect(std::move(reason));
  collect_released(sent_count_);
}

}  // namespace unisono::shm
