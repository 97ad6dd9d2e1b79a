// A Transport with one connected link, to peer 1, and no event loop.
#pragma once

#include "transport/link.hpp"

namespace unisono::testing {

class SingleLinkTransport final : public Transport {
 public:
  /// `link` must outlive the transport.
  explicit SingleLinkTransport(Link& link) : link_(link) {}

  Link& get_link(int /*peer*/) override { return link_; }
  std::span<const int> get_linked_peers() override { return {&peer_index, 1}; }
  std::string describe_peer(int /*peer*/) override { return "stub"; }
  std::string describe_route(int /*peer*/) override { return "stub"; }
  bool is_connecting() override { return false; }
  void wait(Millis /*timeout*/) override {}
  void wake() override {}
  void shut_down() override {}

 private:
  static constexpr int peer_index = 1;

  Link& link_;
};

}  // namespace unisono::testing
