// The protocol between rank 0 of a growing group and the processes that wait in join().
//
// 1. Rank 0 writes an invitation for each request in the JoinQueue.
// 2. The process responds with its port and public key, and the two connect (JoinMonitor).
// 3. Rank 0 publishes the list of admitted tickets, which determines the new ranks.
// 4. All initialize the new group, and each admitted process reports that to rank 0.
//
// From step 2 on, either side fails the attempt if the connection closes.
#pragma once

#include "api/join_monitor.hpp"
#include "api/join_queue.hpp"
#include "config/settings.hpp"
#include "store/bootstrap_deadline.hpp"
#include "store/scoped_store.hpp"

namespace unisono {

/// The prefix of all store keys of one call to grow().
std::string get_attempt_prefix(std::uint64_t attempt_id);

/// Rank 0's side.
class Admission {
 public:
  /// `check_members` throws if a rank of the old group has failed.
  Admission(Store& store, std::uint64_t attempt_id, std::function<void()> check_members);

  /// Admits `expected_count` processes or, if unset, those that are queued. Returns how many.
  int admit_processes(int old_size, std::optional<int> expected_count, const Options& options,
                      const Settings& settings);
  /// Throws if an admitted process or an old rank has failed.
  void check_peers();
  void wait_until_initialized(const Options& options);
  /// Fails the attempt on the admitted processes that are still initializing.
  void disconnect_all() { monitor_.close_all(); }

 private:
  struct Candidate {
    JoinQueue::Ticket ticket;
    int peer;  // Its identity in `monitor_`.
    std::string description;
    tcp::HostAddresses addresses;
    bool has_responded = false;
  };

  void invite_batch(const std::map<JoinQueue::Ticket, std::string>& requests,
                    const Settings& settings, BootstrapDeadline& deadline);

  JoinQueue queue_;
  std::uint64_t attempt_id_;
  std::function<void()> check_members_;
  ScopedStore attempt_store_;
  JoinMonitor monitor_;
  std::vector<Candidate> admitted_;
  int last_peer_ = 0;
};

/// A joining process's position in the queue, for the duration of join().
class JoinRequest {
 public:
  JoinRequest(Store& store, const Settings& settings);
  JoinRequest(const JoinRequest&) = delete;
  JoinRequest& operator=(const JoinRequest&) = delete;
  ~JoinRequest();

  /// Returns once there is an invitation other than the previous one.
  void wait_for_invitation(BootstrapDeadline& deadline);

 private:
  friend class JoinAttempt;

  Store& store_;
  JoinQueue queue_;
  tcp::HostAddresses addresses_;
  std::string encoded_request_;
  JoinQueue::Ticket ticket_;
  std::string invitation_;
};

/// A joining process's side, for one invitation. If the attempt fails on another process, the
/// methods throw an Error of kind peer_lost with rank 0.
class JoinAttempt {
 public:
  struct Assignment {
    int rank;
    int old_size;
    int new_size;
  };

  JoinAttempt(JoinRequest& request, const Settings& settings);

  Assignment wait_for_assignment(BootstrapDeadline& deadline);
  void check_peers();
  void send_initialized() { monitor_.send_initialized(0); }
  Store& get_store() { return attempt_store_; }

 private:
  JoinRequest& request_;
  ScopedStore attempt_store_;
  JoinMonitor monitor_;  // Closed before the keys of `attempt_store_` are discarded.
};

}  // namespace unisono
