// The interface between the protocol layer and the transports.
//
// A link is a non-blocking, ordered stream of frames to and from one peer, shared by all groups. To
// avoid copies, a sender fills a slot once for all readers, and they read it in place.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/bytes.hpp"
#include "base/time.hpp"

namespace unisono {

class BufferExporter;

/// A transport interprets only `size`. See protocol/frame.hpp for the other fields.
struct FrameHeader {
  std::uint64_t context_id = 0;
  std::uint64_t total_size = 0;
  std::uint32_t sequence = 0;
  std::uint32_t size = 0;  // Of the payload.
  std::int32_t root_or_tag = 0;
  std::uint16_t type_bits = 0;
  std::uint8_t kind = 0;
  std::uint8_t flags = 0;
};

inline constexpr std::size_t max_payload_bytes = 256 * KiB;
/// A payload up to this size needs no slot.
inline constexpr std::size_t max_inline_bytes = 208;
/// The total size of the slots that a rank shares among its links.
inline constexpr std::size_t slot_pool_bytes = 2 * MiB;
/// The largest chunk that a collective sends through a slot.
inline constexpr std::size_t max_slot_chunk_bytes = 128 * KiB;
/// The longest time from Link::announce_notice() to Link::are_notices_durable().
inline constexpr Millis max_notice_delay{2000};

/// The properties of a link that higher layers depend on. The defaults describe a byte stream.
struct LinkCapabilities {
  /// send() requires a payload larger than max_inline_bytes to be in a slot.
  bool requires_slots = false;
  /// The link provides Link::get_pair_slot() and Link::get_reusable_payload().
  bool has_pair_slots = false;
  /// A payload is complete when its header arrives, and peek_payload() does not copy it.
  bool has_mapped_payloads = false;
  /// peek() makes no system call, so a rank can spin on it.
  bool is_spinnable = false;
  /// A frame is visible to the peer when send() returns, so there is nothing to flush.
  bool is_synchronous = false;
};

class Link {
 public:
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// Whether send() would accept a payload of `size` bytes now.
  virtual bool is_writable(std::size_t size) = 0;
  /// A slot private to this link, which is faster than Transport::reserve_slot(), or null.
  virtual std::byte* get_pair_slot(std::size_t /*size*/) { return nullptr; }
  /// Requires is_writable(). If the link requires_slots, a payload larger than max_inline_bytes
  /// must be in a slot. The link retains no pointer to other memory.
  virtual void send(const FrameHeader& header, const std::byte* payload) = 0;
  /// Writes buffered data. Returns whether all sent frames would survive this process's exit.
  virtual bool flush() = 0;

  /// The next frame's header, or null. The five functions below act on that frame.
  virtual const FrameHeader* peek() = 0;
  /// The payload, valid until release(). Null if incomplete, or once receive_into() has begun.
  virtual const std::byte* peek_payload() = 0;
  /// Copies the bytes received so far to their offset in `payload`, or discards them if `payload`
  /// is null. Returns true once the payload is complete.
  virtual bool receive_into(std::byte* payload) = 0;
  virtual void release() = 0;
  /// The payload's memory if it is writable and becomes get_pair_slot() after release(), or null.
  virtual std::byte* get_reusable_payload() { return nullptr; }
  /// False if the sender has reclaimed the payload, so that what was read of it is invalid. Check
  /// it after reading and before using the result. Only an excluded rank's payloads are reclaimed.
  virtual bool is_intact() { return true; }
  /// False if peek() would only waste a system call.
  virtual bool may_have_frames() = 0;

  /// Counts one exclusion notice (see Agreement) out of band, where a full link cannot delay it.
  virtual void announce_notice() = 0;
  /// Whether the peer can no longer see this process exit without also seeing that count.
  virtual bool are_notices_durable() = 0;
  /// The number of notices that the peer has announced. Final once has_exited().
  virtual std::uint32_t get_announced_notice_count() = 0;

  /// Set from a vote that excludes the peer until its next reply. Nothing waits for it meanwhile.
  std::optional<Instant> excluded_at;
  [[nodiscard]] bool is_excluded_for(Millis duration) const {
    return excluded_at && Clock::now() - *excluded_at >= duration;
  }

  /// Set when a frame is ready but has to wait. A link that adapts its capacity clears it.
  bool was_send_blocked = false;
  /// The factor by which a sender multiplies its credit window, to fill this link.
  std::size_t window_scale = 1;

  [[nodiscard]] const LinkCapabilities& get_capabilities() const { return capabilities_; }
  [[nodiscard]] bool was_connected() const { return was_connected_; }
  /// Whether no further frames will arrive. Those already received remain readable.
  [[nodiscard]] bool is_disconnected() const { return !disconnect_reason_.empty(); }
  /// Whether the peer's exit is proven, as opposed to the peer being unreachable.
  [[nodiscard]] bool has_exited() const { return has_exited_; }
  /// A predicate to append to the peer's name, such as "exited".
  [[nodiscard]] const std::string& get_disconnect_reason() const { return disconnect_reason_; }

 protected:
  explicit Link(LinkCapabilities capabilities) : capabilities_(capabilities) {}

  bool was_connected_ = false;
  bool has_exited_ = false;
  std::string disconnect_reason_;

 private:
  LinkCapabilities capabilities_;
};

/// What the links of one transport share on a rank, if they do not signal through their sockets.
class SharedLinkState {
 public:
  virtual ~SharedLinkState() = default;
  /// A slot to fill and send, or null if the pool is full. The next call frees it if unsent.
  virtual std::byte* reserve_slot(std::size_t size) = 0;
  /// Wakes the sleeping peers for which a frame has been sent or released.
  virtual void notify() = 0;
  /// Requests a wake-up from the peers. Returns false if there is already work to do.
  virtual bool prepare_to_sleep() = 0;
  virtual void finish_sleep() = 0;
  /// See YieldMonitor::on_yield.
  virtual void handle_yield(Instant /*now*/, bool /*has_switched*/) {}
};

/// One rank's links, indexed by rank in the initial group. Only wake() is thread-safe.
class Transport {
 public:
  virtual ~Transport() = default;

  /// Starts connecting on first use.
  virtual Link& get_link(int peer) = 0;
  /// The peers that have a link so far, whichever side initiated it.
  virtual std::span<const int> get_linked_peers() = 0;
  /// "pid 8731 on node-b"
  virtual std::string describe_peer(int peer) = 0;
  /// The route to `peer`, and why it was chosen: "tcp to 10.0.0.2, the only route".
  virtual std::string describe_route(int peer) = 0;

  /// One slot may be sent on several links, so only the first transport may require slots.
  std::byte* reserve_slot(std::size_t size) { return shared_states_.front()->reserve_slot(size); }
  void notify() {
    for (SharedLinkState* state : shared_states_) state->notify();
  }
  void handle_yield(Instant now, bool has_switched) {
    for (SharedLinkState* state : shared_states_) state->handle_yield(now, has_switched);
  }
  /// Null unless this rank has memory that its local peers can map.
  [[nodiscard]] BufferExporter* get_exporter() const { return exporter_; }

  /// Whether a link is being set up, which only wait() advances.
  virtual bool is_connecting() = 0;
  /// Processes socket events, and blocks for up to `timeout` if there are none.
  virtual void wait(Millis timeout) = 0;
  virtual void wake() = 0;
  /// Closes all links without losing sent frames.
  virtual void shut_down() = 0;

 protected:
  std::vector<SharedLinkState*> shared_states_;
  BufferExporter* exporter_ = nullptr;
};

}  // namespace unisono
