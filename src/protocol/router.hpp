// Multiplexes each link among the groups that use it.
//
// A running collective reads its chunks in place. To avoid head-of-line blocking, any other frame
// is dispatched to its group, which may have to buffer it.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <unordered_map>
#include <utility>

#include "protocol/closed_contexts.hpp"
#include "protocol/slot_writer.hpp"

namespace unisono {

class Router {
 public:
  /// Receives one group's frames. Its functions must not use a link directly, only post().
  class FrameHandler {
   public:
    virtual ~FrameHandler() = default;
    enum class ReceiveState : std::uint8_t { reading, buffering, discarding };
    /// How the group currently handles incoming chunks.
    [[nodiscard]] virtual ReceiveState get_receive_state() const = 0;
    /// The destination of a rendezvous_data payload, or null to discard it.
    virtual std::byte* get_destination(int peer, const FrameHeader& header) = 0;
    /// For rendezvous_data, `payload` is null and the bytes are already at their destination.
    virtual void handle_frame(int peer, const FrameHeader& header, const std::byte* payload) = 0;
    /// See Link::is_intact().
    virtual void handle_reclaimed_payload(int peer) = 0;
  };

  struct RankStatus {
    std::uint64_t last_sequence;  // The last collective that this rank began in the group.
    std::string description;
  };
  using StatusProvider = std::function<RankStatus(std::uint64_t context_id)>;

  Router(Transport& transport, StatusProvider status_provider)
      : transport_(transport),
        slot_writer_(transport),
        status_provider_(std::move(status_provider)) {}

  [[nodiscard]] Transport& get_transport() const { return transport_; }
  SlotWriter& get_slot_writer() { return slot_writer_; }

  /// Also delivers the frames that arrived for `context_id` before this call.
  void open(std::uint64_t context_id, FrameHandler& handler);
  void close(std::uint64_t context_id, ClosedContexts::Entry entry);
  [[nodiscard]] const ClosedContexts& get_closed_contexts() const { return closed_; }
  [[nodiscard]] FrameHandler* find_handler(std::uint64_t context_id) const;

  /// Consumes the frame at the head of `link`. Returns false if it must stay queued for now.
  bool dispatch_frame(int peer, Link& link, const FrameHeader& header);
  /// Dispatches a bounded batch of frames. Returns true if it reached the bound.
  bool dispatch_frames(int peer, Link& link);
  /// Empties every link, so that this rank blocks no sender.
  void drain();
  /// Like drain(), but leaves the chunks that running collectives are about to read.
  void dispatch_links();
  /// Whether `peer` has announced an exclusion notice that no group of this rank has seen.
  [[nodiscard]] bool has_unread_notice(int peer) const;

  /// Sends a frame from any memory. Returns false if the link or the slot pool is full.
  bool try_send(Link& link, const FrameHeader& header, const std::byte* payload);
  /// Queues a copy of a frame, to be sent in order with the others posted to `peer`.
  void post(int peer, const FrameHeader& header, const std::byte* payload = nullptr);
  [[nodiscard]] bool has_posted(int peer) const { return posted_.contains(peer); }

  /// Ends a polling round. Returns whether operations or the router made progress in it.
  bool end_round(bool has_progress) {
    if (!posted_.empty()) send_posted();
    transport_.notify();
    is_stalled_ = !(std::exchange(has_dispatched_, false) || has_progress);
    return !is_stalled_;
  }

 private:
  struct EarlyFrame {
    int peer;
    OwnedFrame frame;
    bool is_intact;
  };
  struct PostedFrames {
    std::list<OwnedFrame> frames;
    bool is_deferred = false;  // The link to an excluded peer is full: only drain() retries.
  };
  struct NoticeCounts {
    std::uint32_t received = 0;
    std::uint32_t early = 0;  // The subset whose context is not open yet.
  };

  void reply_to_query(int peer, const FrameHeader& header);
  void handle_closed(int peer, const FrameHeader& header);
  bool deliver_frame(int peer, Link& link, const FrameHeader& header, FrameHandler* handler);
  static void deliver_copy(const EarlyFrame& copy, FrameHandler& handler);
  void send_posted();

  Transport& transport_;
  SlotWriter slot_writer_;
  StatusProvider status_provider_;
  std::unordered_map<std::uint64_t, FrameHandler*> handlers_;
  ClosedContexts closed_;
  std::unordered_map<std::uint64_t, std::vector<EarlyFrame>> early_frames_;
  std::map<int, PostedFrames> posted_;
  std::map<int, NoticeCounts> notice_counts_;
  bool has_dispatched_ = false;
  bool is_stalled_ = false;
};

}  // namespace unisono
