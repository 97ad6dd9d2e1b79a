// How the ranks choose a transport for each peer. Each transport's factory contributes an opaque
// blob to each of two all-gathers: an offer, and a reply to the other ranks' offers. The first
// factory in `transport_table` that can connect to a peer creates the link to it.
#pragma once

#include "kernels/thread_pool.hpp"
#include "net/crypto.hpp"
#include "net/listener.hpp"
#include "net/routes.hpp"
#include "transport/buffer_exporter.hpp"
#include "transport/socket_link.hpp"
#include "unisono/options.hpp"

namespace unisono {

class LinkFactory;

/// What the TCP links of a rank share.
struct StreamResources {
  std::optional<int> fixed_count;     // UNISONO_STREAMS.
  ThreadPool* thread_pool = nullptr;  // Null until the engine exists.
  int available_count = 64;           // Bounds the descriptors of all additional streams.
};

/// The input of a ConnectionManager. If there are peers, call its three functions in order first.
struct ConnectionPlan {
  using Blobs = std::vector<std::string>;  // One for each rank.
  struct Peer {
    std::string description;
    tcp::HostAddresses addresses = {};
    tcp::Routes routes = {};
    bool should_race = false;  // Either side has several interfaces to choose from.
  };

  std::string create_offer();
  /// Returns this rank's reply.
  std::string read_offers(const Blobs& offers);
  void read_replies(const Blobs& replies);

  int rank = 0;
  std::vector<Peer> peers;
  TransportChoice choice = TransportChoice::automatic;
  std::optional<tcp::KeyRing> keys;  // Empty if there are no peers.
  Encryption encryption = Encryption::remote;
  std::shared_ptr<StreamResources> streams = std::make_shared<StreamResources>();
  std::string label;  // Names the system resources that a killed rank may leave behind.
  Listener listener;  // Empty if there are no peers.

  // The factories set the following, and Peer::routes and Peer::should_race.
  std::vector<std::unique_ptr<LinkFactory>> factories;
  std::vector<int> hosts;  // For each rank, a label common to the ranks that share its memory.
  std::vector<SharedLinkState*> shared_states;
  std::shared_ptr<ExportableHeap> heap;
  std::unique_ptr<BufferExporter> exporter;
};

class LinkFactory {
 public:
  using Blobs = ConnectionPlan::Blobs;
  using LinkPointer = std::unique_ptr<SocketLink>;

  virtual ~LinkFactory() = default;

  virtual std::string create_offer(const ConnectionPlan& plan) = 0;
  virtual std::string read_offers(ConnectionPlan& plan, const Blobs& offers) = 0;
  virtual void read_replies(ConnectionPlan& /*plan*/, const Blobs& /*replies*/) {}

  /// Must give the same result on both ranks.
  [[nodiscard]] virtual bool can_connect(int peer) const = 0;
  virtual LinkPointer create_link(int peer) = 0;
  [[nodiscard]] virtual std::string get_name() const = 0;
  /// If so, the socket may be encrypted, and needs a control connection (see ExitDetector).
  [[nodiscard]] virtual bool sends_frames_on_socket() const = 0;
};

}  // namespace unisono
