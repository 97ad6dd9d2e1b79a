// The production Transport. It connects the socket of each link that a LinkFactory creates.
#pragma once

#include "net/connector.hpp"
#include "transport/link_factory.hpp"

namespace unisono {

class ConnectionManager final : public Transport, private tcp::Connector::Client {
 public:
  /// Starts connecting the links that every rank needs from the beginning.
  explicit ConnectionManager(ConnectionPlan plan);

  Link& get_link(int peer) override;
  std::span<const int> get_linked_peers() override { return linked_peers_; }
  std::string describe_peer(int peer) override { return plan_.peers[peer].description; }
  std::string describe_route(int peer) override;
  bool is_connecting() override { return connector_ && connector_->is_busy(); }
  void wait(Millis timeout) override;
  void wake() override { poller_.wake(); }
  void shut_down() override;

  /// Lets links spread their work over `thread_pool`, which only the driving thread may use.
  void set_thread_pool(ThreadPool& thread_pool) { plan_.streams->thread_pool = &thread_pool; }

  std::function<std::string()> status_provider;  // Called within wait().

 private:
  bool needs_connection(int peer) override;
  bool should_race(int peer) override { return plan_.peers[peer].should_race; }
  void handle_connected(int peer, std::unique_ptr<os::PolledSocket> connection) override {
    get_or_create_link(peer).attach(std::move(connection));
  }
  bool needs_control(int peer) override {
    return is_peer(peer) && select_factory(peer).sends_frames_on_socket();
  }
  void attach_control(int peer, std::unique_ptr<os::PolledSocket> connection) override {
    get_or_create_link(peer).attach_control(std::move(connection));
  }
  bool carries_only_wakeups(int peer) override { return is_peer(peer) && !needs_control(peer); }
  void attach_stream(int peer, int index, std::unique_ptr<os::PolledSocket> connection) override {
    if (is_peer(peer) && links_[peer]) links_[peer]->attach_stream(index, std::move(connection));
  }
  bool is_excluded(int peer) override { return links_[peer] && links_[peer]->excluded_at; }
  std::string get_status_report() override { return status_provider ? status_provider() : ""; }
  void handle_unreachable(int peer, std::string reason) override {
    get_or_create_link(peer).disconnect(std::move(reason));
  }
  [[nodiscard]] bool is_peer(int peer) const {
    return peer >= 0 && peer < std::ssize(links_) && peer != plan_.rank;
  }
  LinkFactory& select_factory(int peer);
  SocketLink& get_or_create_link(int peer);

  ConnectionPlan plan_;  // It owns the memory that the links use.
  os::Poller poller_;
  std::vector<std::unique_ptr<SocketLink>> links_;
  std::vector<int> linked_peers_;
  std::optional<tcp::Connector> connector_;
  Instant timers_processed_at_;
};

}  // namespace unisono
