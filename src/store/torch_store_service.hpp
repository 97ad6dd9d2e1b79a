// A server for clients of PyTorch's TCPStore. They do not authenticate, so their keys are separate
// from those of Unisono's clients.
#pragma once

#include <array>
#include <list>
#include <map>
#include <set>

#include "os/poller.hpp"
#include "store/key_value_map.hpp"
#include "store/torch_protocol.hpp"

namespace unisono {

/// Runs on the thread that polls its connections.
class TorchStoreService {
 public:
  /// Enables the service for this host and for `hosts`, the value of control_keys::torch_hosts.
  void allow_hosts(std::string_view hosts);
  [[nodiscard]] bool is_enabled() const { return is_enabled_; }
  [[nodiscard]] bool is_allowed(const std::string& host) const;

  /// `received` is the start of the connection's data.
  void add_session(std::unique_ptr<os::PolledSocket> connection, std::string_view received);
  /// The value of torch_protocol::rank_count_key.
  [[nodiscard]] std::int64_t get_rank_count() const { return rank_count_; }
  /// Whether a process of this user on this host is among the ranks that it counts.
  [[nodiscard]] bool has_local_user_rank() const { return has_local_user_rank_; }
  void clear_keys();

 private:
  struct Session;
  using Request = torch_protocol::Request;
  using Waiters = std::multimap<std::string, Session*, std::less<>>;

  struct Session {
    std::unique_ptr<os::PolledSocket> connection;
    std::string input;
    std::string output = {};
    std::size_t sent_bytes = 0;
    bool is_validated = false;
    bool is_owner = false;
    /// The keys of a pending wait that were missing at the last check. It is blocked on the last.
    std::vector<std::string> awaited_keys = {};
    /// The entry of a pending wait or barrier, and the container that holds it.
    std::optional<std::pair<Waiters*, Waiters::iterator>> wait_entry = std::nullopt;
  };

  bool process_session(Session& session);
  void handle_request(Session& session, const Request& request);
  std::string read_values(const Request& request);
  std::string list_keys();
  std::int64_t add_to_counter(std::string_view key, std::int64_t amount);
  bool contains_key(std::string_view key);
  void continue_wait(Session& session);
  void enter_barrier(Session& session, std::string_view key, std::int64_t world_size);
  void wake_waiters(std::string_view key, std::size_t max_count = SIZE_MAX);
  static void cancel_wait(Session& session);
  static void send_reply(Session& session, std::string_view reply);
  static void flush_output(Session& session);

  bool is_enabled_ = false;
  bool allows_any_host_ = false;
  std::set<std::string> allowed_addresses_;
  KeyValueMap map_;
  std::int64_t rank_count_ = 0;
  bool has_local_user_rank_ = false;
  std::list<Session> sessions_;
  Waiters key_waiters_;
  Waiters barrier_waiters_;
  std::array<std::byte, 64 * KiB> receive_buffer_{};
};

}  // namespace unisono
