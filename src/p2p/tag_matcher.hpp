// Matches a group's sends, receives and probes by tag and source.
//
// A small message is sent eagerly, and is queued at the receiver if unexpected. A large one, or any
// when the eager credit is exhausted, uses a rendezvous (rts, cts, data) and stays at the sender
// until it is matched. So every frame can be consumed on arrival, and none blocks a collective.
#pragma once

#include <list>
#include <map>
#include <unordered_map>
#include <utility>

#include "protocol/group_context.hpp"

namespace unisono {

class TagMatcher {
 public:
  explicit TagMatcher(GroupContext& group) : group_(group) {}

  void start(Message& message);
  /// Returns whether it made progress.
  bool poll();
  [[nodiscard]] const std::vector<Message*>& get_pending_messages() const { return pending_; }

  [[nodiscard]] bool is_urgent() const { return pending_.size() > small_receive_count_; }

  std::byte* get_destination(const Flow& flow, const FrameHeader& header);
  void handle_frame(Flow& flow, const FrameHeader& header, const std::byte* payload);

  /// Cancels unmatched receives, and rejects all rendezvous requests from now on.
  void stop_receiving(const Failure& reason);
  /// Completes all pending messages with the group's failure.
  void fail_all();

 private:
  static constexpr int max_frames_per_poll = 64;

  struct PeerQueues {
    Flow* flow = nullptr;
    // Sends to this peer, by protocol stage.
    std::list<Message*> queued;
    std::unordered_map<std::uint32_t, Message*> awaiting_cts;
    std::list<Message*> streaming;
    std::vector<Message*> flushing;
    std::uint32_t next_rts_id = 0;
    std::size_t credit_used = 0;
    // Receives from this peer.
    std::size_t unmatched_count = 0;
    std::list<Message*> accepted;
    std::size_t credit_owed = 0;
    // The eager message whose fragments are arriving. They go to a receive, or else to a buffer.
    Message* fragment_receive = nullptr;
    std::vector<std::byte> fragment_buffer;
    FrameHeader fragment_header;

    /// Whether large messages flow both ways, on a link that can carry both in the same slots.
    [[nodiscard]] bool is_exchanging() const {
      return !streaming.empty() && !accepted.empty() &&
             flow->link.get_capabilities().has_pair_slots;
    }
    [[nodiscard]] bool has_partial_message() const {
      return fragment_receive != nullptr || !fragment_buffer.empty();
    }
    [[nodiscard]] bool needs_input() const {
      return fragment_receive != nullptr || unmatched_count + queued.size() + awaiting_cts.size() +
                                                    streaming.size() + accepted.size() >
                                                0;
    }
  };

  using Key = std::pair<int, int>;  // Tag and rank.
  /// An eager message or a rendezvous request.
  struct IncomingMessage {
    std::uint64_t order = 0;
    int rank = 0;
    FrameHeader header;
    const std::byte* payload = nullptr;
    std::vector<std::byte> owned_payload = {};
    Message* local_send = nullptr;  // A send to this rank that still holds the payload.
    std::list<Key>::iterator arrival = {};
  };
  struct PostedReceive {
    std::uint64_t order;
    Message* receive;
  };
  using PostedMap = std::multimap<Key, PostedReceive>;
  using UnexpectedMap = std::multimap<Key, IncomingMessage>;

  PeerQueues& get_peer(int rank);
  void start_send(Message& send);
  void start_receive(Message& receive);
  void start_probe(Message& probe);
  UnexpectedMap::iterator find_unexpected(const Message& receive);
  void add_posted(PostedMap& posted, Message& receive);
  Message* take_posted(PostedMap& posted, int tag, int rank);
  void handle_incoming(IncomingMessage incoming);
  void handle_fragment(PeerQueues& peer, const FrameHeader& header, const std::byte* payload);
  bool complete_probes(int rank, const FrameHeader& header);
  void complete_probe(Message& probe, int rank, const FrameHeader& header);
  [[nodiscard]] bool can_probe_early(bool has_any_source) const;
  bool dispatch_next(Flow& flow);
  bool set_destination(Message& receive, int rank, const FrameHeader& header);
  void start_transfer(Message& receive, const IncomingMessage& incoming);
  static void return_credit(PeerQueues& peer, std::size_t message_bytes);
  bool poll_sends(PeerQueues& peer);
  [[nodiscard]] Bytes get_next_chunk(const Message& send) const;
  bool try_send_chunk(PeerQueues& peer, const std::byte* payload);
  bool try_swap_chunks(PeerQueues& peer);
  bool try_start_send(PeerQueues& peer, Message& send);
  bool try_send_eagerly(PeerQueues& peer, Message& send);
  Flow* read_sources(int source, int& live_peer_count);
  void check_any_source();
  void complete_message(Message& message, const Failure* failure = nullptr);

  GroupContext& group_;
  std::vector<Message*> pending_;
  std::map<int, PeerQueues> peers_;
  PostedMap posted_;
  PostedMap probes_;
  PostedMap::node_type spare_node_;  // Reused to avoid an allocation.
  UnexpectedMap unexpected_;
  std::list<Key> arrival_order_;  // Of `unexpected_`, for any_tag.
  std::uint64_t last_order_ = 0;
  std::size_t wildcard_count_ = 0;  // Posted receives and probes with any_source.
  std::size_t small_receive_count_ = 0;
  bool is_closing_ = false;
};

}  // namespace unisono
