// Establishes exactly one connection to each peer, whichever side dials and however often.
//
// Both ranks may dial concurrently, to several addresses, so one reachable direction suffices. The
// higher rank selects the first authenticated connection, sends one byte on it, and closes the
// others. If there are several routes, a connection must first carry probe bytes from the lower
// rank: an interface's nominal speed does not reflect Wi-Fi, tunnels or traffic shaping.
//
// The rank that dialed the chosen connection then dials the same address again, for the link's
// control connection (see ExitDetector), and on request for its additional streams (see StreamSet).
#pragma once

#include <list>
#include <map>

#include "net/acceptor.hpp"
#include "net/crypto.hpp"
#include "net/dialer.hpp"

namespace unisono::tcp {

/// The credentials of `unisono status`, for the keys of rank `key_owner`. `keys` must outlive them.
/// Such a client receives one status report and is disconnected.
Credentials get_status_credentials(KeyRing& keys, int key_owner, Encryption encryption);

class Connector {
 public:
  class Client {
   public:
    virtual ~Client() = default;
    /// Whether `peer` exists and its link is neither established nor abandoned.
    virtual bool needs_connection(int peer) = 0;
    /// Whether to race the connections to `peer`. Both sides must return the same value.
    virtual bool should_race(int peer) = 0;
    virtual void handle_connected(int peer, std::unique_ptr<os::PolledSocket> connection) = 0;
    /// Whether the link to `peer` is or will be a TCP link, which needs a control connection.
    virtual bool needs_control(int peer) = 0;
    virtual void attach_control(int peer, std::unique_ptr<os::PolledSocket> connection) = 0;
    /// Whether the connection to `peer` will carry only wake-ups, which need no encryption.
    virtual bool carries_only_wakeups(int /*peer*/) { return false; }
    virtual void attach_stream(int /*peer*/, int /*index*/,
                               std::unique_ptr<os::PolledSocket> /*connection*/) {}
    virtual bool is_excluded(int peer) = 0;
    /// The report for a client with get_status_credentials().
    virtual std::string get_status_report() = 0;
    virtual void handle_unreachable(int peer, std::string reason) = 0;
  };

  /// `keys` must outlive it, and pins the peers by rank.
  Connector(os::Poller& poller, Listener listener, KeyRing& keys, int rank, Encryption encryption,
            Client& client);

  /// Starts after `delay`. If every address refuses, `peer` has `grace_period` to dial this rank.
  void dial(int peer, const Routes& routes, Millis delay, Millis grace_period);
  /// Dials the streams below `count` that it has not dialed yet, if this rank dialed the link.
  void dial_streams(int peer, int count);
  /// Whether a link is being set up to a peer that is not excluded.
  [[nodiscard]] bool is_busy() const;
  /// Returns when it should next be called.
  Instant process_timers(Instant now);

 private:
  enum class Direction : std::uint8_t { incoming, outgoing };
  enum class Selection : std::uint8_t { pending, selected, failed };
  struct Dial {
    std::unique_ptr<Dialer> dialer;
    Instant last_response_at;
    Millis grace_period;
  };
  struct DialedLink {
    os::Address address;
    int stream_count = 0;
  };
  struct StreamDial {
    std::unique_ptr<Dialer> dialer;
    Instant deadline;
  };
  struct CandidateConnection {
    int peer;
    std::unique_ptr<os::PolledSocket> connection;
    std::size_t probe_bytes_left;
    Direction direction;
  };

  void handle_accepted(int identity, std::unique_ptr<os::PolledSocket> connection);
  void add_candidate(int peer, std::unique_ptr<os::PolledSocket> connection, Direction direction);
  std::unique_ptr<Dialer> dial_channel(int peer, const os::Address& address, int channel,
                                       Dialer::ConnectHandler on_connect);
  Instant process_stream_timers(Instant now);
  void dial_control(int peer, const os::Address& address);
  void advance_candidate(std::list<CandidateConnection>::iterator entry);
  Selection advance_selection(CandidateConnection& candidate) const;

  os::Poller& poller_;
  Credentials credentials_;
  Client& client_;
  Acceptor acceptor_;
  std::map<int, Dial> dials_;
  std::list<CandidateConnection> candidates_;
  std::map<int, DialedLink> dialed_links_;
  std::list<StreamDial> stream_dials_;
};

}  // namespace unisono::tcp
