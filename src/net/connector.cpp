#include "net/connector.hpp"

#include <algorithm>
#include <array>

namespace unisono::tcp {
namespace {

constexpr Millis unreachable_timeout{20'000};
// 8 ms on a gigabit link, and more than a traffic shaper's burst size.
constexpr std::size_t probe_bytes = MiB;

// A dialer's identity has its rank in the low bits, and the connection's use in the others.
constexpr int rank_bits = 24;
constexpr int data_channel = 0;
constexpr int control_channel = 1;
constexpr int status_channel = 2;
constexpr int first_stream_channel = 3;

int make_identity(int rank, int channel) { return rank | channel << rank_bits; }
int get_rank(int identity) { return identity & ((1 << rank_bits) - 1); }
int get_channel(int identity) { return identity >> rank_bits; }

Credentials get_link_credentials(KeyRing& keys, int identity, Encryption encryption) {
  const auto get_secret = [&keys](int peer) { return keys.get_secret(get_rank(peer)); };
  return {Purpose::link, get_secret, identity, encryption};
}

Credentials get_rank_credentials(KeyRing& keys, int rank, Encryption encryption,
                                 Connector::Client& client) {
  Credentials credentials = get_link_credentials(keys, rank, encryption);
  credentials.needs_no_encryption = [&client](int identity) {
    return get_channel(identity) == data_channel && client.carries_only_wakeups(identity);
  };
  return credentials;
}

}  // namespace

Credentials get_status_credentials(KeyRing& keys, int key_owner, Encryption encryption) {
  return get_link_credentials(keys, make_identity(key_owner, status_channel), encryption);
}

Connector::Connector(os::Poller& poller, Listener listener, KeyRing& keys, int rank,
                     Encryption encryption, Client& client)
    : poller_(poller),
      credentials_(get_rank_credentials(keys, rank, encryption, client)),
      client_(client),
      acceptor_(poller, std::move(listener), credentials_, [this](auto connection, int identity) {
        handle_accepted(identity, std::move(connection));
      }) {}

void Connector::dial(int peer, const Routes& routes, Millis delay, Millis grace_period) {
  const Instant start = deadline_after(delay);
  auto dialer = std::make_unique<Dialer>(
      poller_, routes, credentials_, peer, start, [this, peer](auto connection) {
        add_candidate(peer, std::move(connection), Direction::outgoing);
      });
  dials_[peer] = {std::move(dialer), start, grace_period};
}

std::unique_ptr<Dialer> Connector::dial_channel(int peer, const os::Address& address, int channel,
                                                Dialer::ConnectHandler on_connect) {
  Credentials credentials = credentials_;
  credentials.identity = make_identity(credentials.identity, channel);
  const Instant now = Clock::now();
  auto dialer = std::make_unique<Dialer>(poller_, Routes{{address}}, std::move(credentials), peer,
                                         now, std::move(on_connect));
  dialer->process_timers(now);
  return dialer;
}

void Connector::dial_control(int peer, const os::Address& address) {
  dialed_links_[peer] = {address};
  auto dialer = dial_channel(peer, address, control_channel, [this, peer](auto connection) {
    client_.attach_control(peer, std::move(connection));
    dials_.erase(peer);
  });
  dials_[peer] = {std::move(dialer), Clock::now(), response_timeout};
}

void Connector::dial_streams(int peer, int count) {
  const auto found = dialed_links_.find(peer);
  if (found == dialed_links_.end()) return;
  for (DialedLink& link = found->second; link.stream_count < count; ++link.stream_count) {
    const int index = link.stream_count;
    const auto entry =
        stream_dials_.insert(stream_dials_.end(), {nullptr, deadline_after(unreachable_timeout)});
    entry->dialer = dial_channel(peer, link.address, first_stream_channel + index,
                                 [this, peer, index, entry](auto connection) {
                                   client_.attach_stream(peer, index, std::move(connection));
                                   stream_dials_.erase(entry);
                                 });
  }
}

// A link works without the streams that fail to connect.
Instant Connector::process_stream_timers(Instant now) {
  stream_dials_.remove_if([&](const StreamDial& dial) {
    return now >= dial.deadline && !dial.dialer->is_awaiting_answer();
  });
  Instant next = Instant::max();
  for (StreamDial& dial : stream_dials_) next = std::min(next, dial.dialer->process_timers(now));
  return next;
}

bool Connector::is_busy() const {
  const auto is_awaited = [this](int peer) { return !client_.is_excluded(peer); };
  return std::ranges::any_of(dials_, [&](const auto& dial) { return is_awaited(dial.first); }) ||
         std::ranges::any_of(candidates_, is_awaited, &CandidateConnection::peer);
}

void Connector::handle_accepted(int identity, std::unique_ptr<os::PolledSocket> connection) {
  const int peer = get_rank(identity);
  switch (const int channel = get_channel(identity)) {
    case data_channel:
      return add_candidate(peer, std::move(connection), Direction::incoming);
    case control_channel:
      if (client_.needs_control(peer)) client_.attach_control(peer, std::move(connection));
      return;
    case status_channel:
      // The report fits in the send buffer of a new socket.
      std::ignore = connection->get_socket().send(to_bytes(client_.get_status_report()));
      return;
    default:
      return client_.attach_stream(peer, channel - first_stream_channel, std::move(connection));
  }
}

void Connector::add_candidate(int peer, std::unique_ptr<os::PolledSocket> connection,
                              Direction direction) {
  if (!client_.needs_connection(peer)) return;
  const auto entry = candidates_.insert(
      candidates_.end(),
      {peer, std::move(connection), client_.should_race(peer) ? probe_bytes : 0, direction});
  entry->connection->set_ready_callback([this, entry] { advance_candidate(entry); });
  advance_candidate(entry);
}

void Connector::advance_candidate(std::list<CandidateConnection>::iterator entry) {
  const int peer = entry->peer;
  const Selection selection = advance_selection(*entry);
  if (selection == Selection::pending) {
    const bool is_sending = credentials_.identity < peer && entry->probe_bytes_left != 0;
    return entry->connection->set_interest(is_sending ? os::Interest::read_write
                                                      : os::Interest::read);
  }
  auto connection = std::move(entry->connection);
  const bool is_outgoing = entry->direction == Direction::outgoing;
  candidates_.erase(entry);
  if (selection == Selection::failed) return;
  dials_.erase(peer);
  candidates_.remove_if([&](const CandidateConnection& other) { return other.peer == peer; });
  if (!client_.needs_connection(peer)) return;
  const os::Address address = connection->get_socket().get_peer_address();
  client_.handle_connected(peer, std::move(connection));
  if (is_outgoing && client_.needs_control(peer)) dial_control(peer, address);
}

// The lower rank sends the probe bytes; the higher rank selects the connection with a 1-byte reply.
Connector::Selection Connector::advance_selection(CandidateConnection& candidate) const {
  const os::Socket& socket = candidate.connection->get_socket();
  const bool is_higher_rank = credentials_.identity > candidate.peer;
  std::array<std::byte, 32 * KiB> block{};
  while (candidate.probe_bytes_left != 0) {
    const Bytes part = slice(Bytes(block), 0, candidate.probe_bytes_left);
    const auto count = is_higher_rank ? socket.receive(part) : socket.send(part);
    if (!count) return Selection::failed;
    if (*count == 0) return Selection::pending;
    candidate.probe_bytes_left -= *count;
  }
  const auto count =
      is_higher_rank ? socket.send(to_bytes("!")) : socket.receive({block.data(), 1});
  if (!count) return Selection::failed;
  return *count == 0 ? Selection::pending : Selection::selected;
}

Instant Connector::process_timers(Instant now) {
  acceptor_.process_timers(now);
  Instant next = process_stream_timers(now);
  for (auto entry = dials_.begin(); entry != dials_.end();) {
    const int peer = entry->first;
    Dial& dial = entry->second;
    const bool is_selecting = std::ranges::contains(candidates_, peer, &CandidateConnection::peer);
    if (!is_selecting) next = std::min(next, dial.dialer->process_timers(now));
    if (is_selecting || dial.dialer->is_awaiting_answer()) dial.last_response_at = now;
    const bool is_refused = dial.dialer->have_all_ended(Handshake::State::refused);
    const bool is_rejected = dial.dialer->has_any_ended(Handshake::State::rejected);
    if (now - dial.last_response_at <
        (is_refused || is_rejected ? dial.grace_period : unreachable_timeout)) {
      ++entry;
      continue;
    }
    const std::string attempts = dial.dialer->describe_attempts();
    entry = dials_.erase(entry);
    client_.handle_unreachable(
        peer, (is_refused ? "exited, or a firewall refuses " : "cannot be reached at ") + attempts);
    next = now;
  }
  return next;
}

}  // namespace unisono::tcp
