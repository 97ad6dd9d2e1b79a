// Consensus on one Decision while any rank may exit, stall or be partitioned. It also works in a
// group that has failed.
//
// A vote is one instance of Paxos, in which a leader's ballot is its rank. Each rank follows the
// lowest rank that it does not suspect:
//
//   prepare  leader to all    announces the leader; a rank that has the decision replies with it
//   promise  to the leader    this rank's vote, and any proposal that it has accepted
//   propose  leader to all    the proposal with the highest ballot or, if none, the combined votes
//   accept   to the leader
//   decide   leader to all
//
// The leader waits for every rank that it does not suspect, and continues only with a majority.
// Ranks that are known to have exited are not counted, so one of two ranks can continue alone. Of
// two equal halves, the one with the lowest rank wins. A leader without a majority resigns, and the
// next rank leads. The cost is O(n) messages per leader, and four hops without failures.
//
// A rank that has exited may first have decided without a stopped or partitioned peer. So before a
// rank accepts a proposal, it sends an exclusion notice to each non-participant, and announces the
// notice out of band (Link::announce_notice). A rank that has a notice for this vote, or lacks one
// that was announced, still counts the sender after its exit. Any two majorities therefore
// intersect.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "base/wire.hpp"
#include "protocol/group_context.hpp"

namespace unisono {

struct Decision {
  bool ok = true;         // Every rank that is not missing voted true.
  bool is_final = false;  // Some rank is shrinking the group, so no vote follows.
  std::set<int> missing = {};

  bool operator==(const Decision&) const = default;
};

class Vote final : public Operation {
 public:
  explicit Vote(Communicator* owner) : Operation(Type::vote, owner) {
    signature.kind = CallKind::agree;
  }

  /// Input: this rank's vote; `missing` is neither awaited nor counted. Output: the agreed result.
  Decision decision;
  bool allow_minority = false;
  /// This rank's calls before the vote, unless the group has failed.
  std::optional<CallHistory> history;
};

class Agreement {
 public:
  explicit Agreement(GroupContext& group) : group_(group) {}

  void begin_vote(Vote& vote);
  /// Whether the vote has ended. It succeeded unless get_failure() is set.
  [[nodiscard]] bool has_ended() const { return vote_ == nullptr; }
  /// Null if the decision included this rank, regardless of later failures.
  [[nodiscard]] const Failure* get_failure() const {
    return failure_ && !is_in_decision_ ? &*failure_ : nullptr;
  }

  /// These two require !has_ended(). poll() returns whether it made progress.
  bool poll();
  void process_timers(Instant now);
  void resign(Failure reason);
  [[nodiscard]] std::vector<int> get_awaited_ranks() const {
    return {round_.awaited.begin(), round_.awaited.end()};
  }

  void handle_frame(int rank, const FrameHeader& header, const std::byte* payload);
  void handle_notice(int rank, std::uint32_t round) { notice_rounds_[rank] = round; }
  /// The last decision, which a closing rank must send to peers that may not have received it.
  [[nodiscard]] std::optional<OwnedFrame> get_decision_frame() const;

 private:
  enum class MessageType : std::uint8_t { prepare, promise, propose, accept, decide, resign };
  struct Proposal {
    int ballot = -1;
    Decision decision;
  };
  struct Promise {
    Decision vote;
    Proposal accepted;
    std::optional<CallHistory> history;
  };
  struct Round {
    int leader = -1;  // Proposals from lower ranks are rejected.
    Proposal accepted;
    std::set<int> suspected;
    std::set<int> listeners;  // Ranks to which this rank sends its decision or resignation.
    int highest_leader = -1;  // The highest rank that anyone is known to follow.
    std::set<int> awaited;
    std::optional<Instant> wait_start;
    bool has_group_failed = false;     // At the last process_timers().
    std::set<int> absent;              // Non-participants of an accepted proposal,
    std::set<int> notified;            // and those of them that have been sent a notice.
    std::set<int> unanswered_leaders;  // They get an accept once the notices are durable.
    // Used only by the leader.
    std::map<int, Promise> promises;
    std::set<int> acceptors;
    std::set<int> proposed_absent;
    bool has_proposed = false;
  };

  [[nodiscard]] bool is_skipped(int rank) const {
    return vote_->decision.missing.contains(rank) || round_.suspected.contains(rank);
  }
  [[nodiscard]] bool is_excluded() const {
    return last_decision_ && last_decision_->missing.contains(group_.rank());
  }
  bool suspect_lost_ranks();
  void follow_leader(int leader);
  bool advance_leader();
  [[nodiscard]] bool has_departed(int rank) const;
  [[nodiscard]] bool may_have_decided(int rank) const;
  [[nodiscard]] std::set<int> find_absent(const std::set<int>& participants) const;
  void request_acceptance(std::set<int> participants);
  bool send_notices();
  bool check_histories(const std::set<int>& ranks);
  bool check_majority(const std::set<int>& present);
  void propose_decision();
  void commit_decision(const Decision& decision);
  void handle_message(int rank, MessageType type, wire::Reader reader);
  [[nodiscard]] OwnedFrame make_frame(MessageType type, std::uint32_t round,
                                      std::string_view payload) const;
  void send_message(int rank, MessageType type, std::string_view payload = {});
  void post_frame(int rank, const OwnedFrame& frame);

  GroupContext& group_;
  Vote* vote_ = nullptr;
  bool is_in_decision_ = false;  // Of the last vote that this rank began.
  std::uint32_t round_index_ = 0;
  Round round_;
  std::optional<Decision> last_decision_;  // Of the previous round.
  std::optional<Failure> failure_;         // Once set, this rank participates in no vote.
  std::vector<std::pair<int, OwnedFrame>> early_frames_;
  std::map<int, std::uint32_t> notice_rounds_;  // By sender: the vote of its last notice.
};

}  // namespace unisono
