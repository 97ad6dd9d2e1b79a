#pragma once

#include <array>
#include <atomic>
#include <list>
#include <map>
#include <set>
#include <thread>

#include "net/acceptor.hpp"
#include "store/key_value_map.hpp"
#include "store/store_client.hpp"
#include "store/torch_store_service.hpp"

namespace unisono {

/// Serves a KeyValueMap over TCP from a dedicated thread. A TorchStoreService shares its port.
class StoreService {
 public:
  /// It accepts the clients of `target`, whose addresses it ignores.
  StoreService(Listener listener, const StoreTarget& target, std::string job_id = {});
  ~StoreService();

  /// The address at which this host reaches the server.
  [[nodiscard]] os::Address get_local_address() const;
  /// The number of connections from other processes that have completed a BootstrapAllGather.
  [[nodiscard]] int get_remote_client_count() const { return remote_client_count_; }
  [[nodiscard]] bool is_forked() const { return fork_guard_.is_forked(); }

 private:
  struct Session;
  using ProcessSet = std::multiset<std::string, std::less<>>;
  using WaitersByKey = std::multimap<std::string, Session*, std::less<>>;
  using WaitersByDeadline = std::multimap<Instant, Session*>;

  /// A client has one request in flight at a time.
  struct Session {
    std::unique_ptr<os::PolledSocket> connection;
    bool is_remote;
    bool is_counted = false;
    std::optional<ProcessSet::iterator> process = std::nullopt;
    std::string input = {};
    std::string output = {};
    std::size_t sent_bytes = 0;
    std::optional<std::pair<WaitersByKey::iterator, WaitersByDeadline::iterator>> wait_entries =
        std::nullopt;
    Opcode wait_opcode = Opcode::get;
  };

  void run_event_loop();
  void add_session(std::unique_ptr<os::PolledSocket> connection, bool is_remote);
  void add_torch_session(std::unique_ptr<os::PolledSocket> connection, std::string_view received);
  bool receive_request(Session& session);
  bool handle_control_request(Session& session, const StoreRequest& request);
  void handle_request(Session& session, const StoreRequest& request);
  void wake_waiters(std::string_view key);
  void send_reply(Session& session, ReplyKind kind, std::string_view text = {});
  static void flush_output(Session& session);
  void cancel_wait(Session& session);

  const os::ForkGuard fork_guard_;
  os::Poller poller_;
  const os::Address bound_address_;
  const std::string job_id_;
  tcp::Acceptor acceptor_;
  StoreReply last_rejection_;
  std::set<std::string> logged_rejections_;
  std::set<std::string> logged_warnings_;
  ProcessSet live_processes_;
  std::atomic<int> remote_client_count_{0};
  Backoff backoff_{store_backoff};
  KeyValueMap map_;
  TorchStoreService torch_service_;
  std::list<Session> sessions_;
  WaitersByKey waiters_by_key_;
  WaitersByDeadline waiters_by_deadline_;
  std::array<std::byte, 64 * KiB> receive_buffer_{};
  std::atomic<bool> is_stopping_{false};
  std::thread thread_;
};

}  // namespace unisono
