#include "net/handshake.hpp"

#include <random>

#include "net/crypto.hpp"
#include "net/tls.hpp"
#include "support/ranks.hpp"
#include "support/socket_pair.hpp"

namespace unisono::testing {
namespace {

using State = tcp::Handshake::State;

tcp::Credentials make_credentials(const std::string& secret, Encryption encryption) {
  return {tcp::Purpose::store, [secret](int /*identity*/) { return secret; }, 0, encryption};
}

// Forwards one direction of a connection and records it. It can flip one bit.
struct Relay {
  void forward(const os::Socket& source, const os::Socket& destination) {
    std::array<std::byte, 4 * KiB> block{};
    const os::IoResult count = source.receive(block);
    if (!count) return destination.finish_sending();
    if (const std::size_t index = flipped_offset - recording.size(); index < *count)
      block[index] ^= static_cast<std::byte>(1 << (flipped_offset % 8));
    recording += to_string_view({block.data(), *count});
    if (*count != 0) std::ignore = destination.send({block.data(), *count});
  }

  std::size_t flipped_offset = SIZE_MAX / 2;
  std::string recording;
};

// A dialer and an acceptor, with a Relay for each direction between them.
class RelayedHandshake {
 public:
  RelayedHandshake(tcp::Credentials dialer_credentials, tcp::Credentials acceptor_credentials)
      : credentials_{std::move(dialer_credentials), std::move(acceptor_credentials)} {
    auto [dialer_socket, front] = create_socket_pair();
    auto [back, acceptor_socket] = create_socket_pair();
    relay_sockets_ = {std::move(front), std::move(back)};
    dialer.emplace(poller_, std::move(dialer_socket), tcp::Handshake::Role::dialer, credentials_[0],
                   [] {});
    acceptor.emplace(poller_, std::move(acceptor_socket), tcp::Handshake::Role::acceptor,
                     credentials_[1], [] {});
  }

  void forward_data() {
    poller_.wait(Millis(0));
    requests.forward(relay_sockets_[0], relay_sockets_[1]);
    replies.forward(relay_sockets_[1], relay_sockets_[0]);
  }

  /// Runs until the dialer has a result, or `is_done` returns true.
  State run(const std::function<bool()>& is_done = [] { return false; }) {
    EXPECT_TRUE(wait_until([&] {
      for (int round = 0; round < 8; ++round) forward_data();
      return dialer->get_state() > State::authenticating || is_done();
    }));
    return dialer->get_state();
  }

  void end_streams() const {
    for (const os::Socket& socket : relay_sockets_) socket.finish_sending();
  }

 private:
  os::Poller poller_;
  std::array<tcp::Credentials, 2> credentials_;
  std::array<os::Socket, 2> relay_sockets_;

 public:
  Relay requests;
  Relay replies;
  std::optional<tcp::Handshake> dialer;
  std::optional<tcp::Handshake> acceptor;
};

TEST(Handshake, UsesTlsIfEitherSideRequiresItAndNeverDowngrades) {
  using enum Encryption;
  for (const Encryption dialer : {none, all, remote}) {
    for (const Encryption acceptor : {none, all, remote}) {
      RelayedHandshake pair(make_credentials("key", dialer), make_credentials("key", acceptor));
      const bool requires_tls = dialer == all || acceptor == all;
      if (requires_tls && (dialer == none || acceptor == none)) {
        EXPECT_EQ(pair.run(), State::rejected);
        EXPECT_THAT(pair.dialer->get_failure(), HasSubstr("UNISONO_ENCRYPT is 0 on only one"));
        continue;
      }
      ASSERT_EQ(pair.run(), State::authenticated);
      ASSERT_EQ(pair.acceptor->get_state(), State::authenticated);
      const auto connection = pair.dialer->release();
      const std::size_t handshake_bytes = pair.requests.recording.size();
      ASSERT_EQ(connection->get_socket().send(to_bytes("plaintext")), 9U);
      wait_until([&] {
        pair.forward_data();
        return pair.requests.recording.size() > handshake_bytes;
      });
      EXPECT_EQ(pair.requests.recording.contains("plaintext"), !requires_tls);
    }
  }
}

TEST(Handshake, RejectsAWrongSecretOnBothSides) {
  for (const Encryption encryption : {Encryption::none, Encryption::all}) {
    RelayedHandshake pair(make_credentials("key", encryption), make_credentials("kez", encryption));
    EXPECT_EQ(pair.run(), State::rejected);
    EXPECT_EQ(pair.acceptor->get_state(), State::rejected);
    EXPECT_THAT(pair.dialer->get_failure(), HasSubstr("set UNISONO_TOKEN"));
  }
}

TEST(Handshake, RejectsAReplayOfEitherSide) {
  for (const Encryption encryption : {Encryption::none, Encryption::all}) {
    const tcp::Credentials credentials = make_credentials("key", encryption);
    RelayedHandshake pair(credentials, credentials);
    ASSERT_EQ(pair.run(), State::authenticated);
    for (const bool is_acceptor : {true, false}) {
      auto [replayer, socket] = create_socket_pair();
      std::ignore = replayer.send(to_bytes((is_acceptor ? pair.requests : pair.replies).recording));
      os::Poller poller;
      const auto role = is_acceptor ? tcp::Handshake::Role::acceptor : tcp::Handshake::Role::dialer;
      const tcp::Handshake handshake(poller, std::move(socket), role, credentials, [] {});
      while (handshake.get_state() <= State::authenticating) poller.wait(tick_interval);
      EXPECT_EQ(handshake.get_state(), State::rejected);
    }
  }
}

TEST(Handshake, FailsAfterAFlippedBitInAGreetingOrInTls) {
  const tcp::Credentials credentials = make_credentials("key", Encryption::all);
  RelayedHandshake intact(credentials, credentials);
  ASSERT_EQ(intact.run(), State::authenticated);
  constexpr std::size_t greeting_bytes = 35;
  for (const auto direction : {&RelayedHandshake::requests, &RelayedHandshake::replies}) {
    const std::string& recording = (intact.*direction).recording;
    for (std::size_t offset = 0; offset < recording.size(); offset += offset < 16 ? 1 : 11) {
      // RFC 8446 ignores the version in the header of an unencrypted record.
      if (offset == greeting_bytes + 1 || offset == greeting_bytes + 2) continue;
      RelayedHandshake pair(credentials, credentials);
      (pair.*direction).flipped_offset = offset;
      // A side may wait for the rest of a record whose length has grown.
      int round_count = 0;
      pair.run([&] { return (pair.*direction).recording.size() > offset && ++round_count > 3; });
      pair.end_streams();
      EXPECT_NE(pair.run(), State::authenticated) << "at offset " << offset;
    }
  }
}

TEST(KeyRing, GivesASecretOnlyToTheOwnersOfThePinnedKeys) {
  const std::array keys{tcp::KeyPair::generate(), tcp::KeyPair::generate(),
                        tcp::KeyPair::generate()};
  const auto get_secret = [&](int local, int remote, const char* salt = "") {
    tcp::KeyRing ring(tcp::KeyPair(keys[local].get_private_key()), salt);
    ring.add_peer(remote, keys[remote].get_public_key());
    return ring.get_secret(remote).value();
  };
  EXPECT_EQ(get_secret(0, 1), get_secret(1, 0));
  EXPECT_NE(get_secret(0, 1), get_secret(2, 0));
  EXPECT_NE(get_secret(0, 1), get_secret(1, 0, "token"));

  tcp::KeyRing ring;
  ring.add_peer(1, std::string(32, '\0'));  // A point of small order.
  ring.add_peer(2, "short");
  for (const int peer : {0, 1, 2}) EXPECT_EQ(ring.get_secret(peer), std::nullopt);
}

// Returns a client and a server whose sockets have established filters.
std::pair<os::Socket, os::Socket> create_tls_pair(std::uint64_t records_per_key) {
  auto sockets = create_socket_pair();
  const std::string key(tcp::hmac_bytes, 'k');
  auto client = std::make_unique<tcp::Tls>(tcp::Tls::Role::client, key, records_per_key);
  auto server = std::make_unique<tcp::Tls>(tcp::Tls::Role::server, key, records_per_key);
  bool is_server_done = false;
  EXPECT_TRUE(wait_until([&] {
    constexpr auto established = tcp::Tls::Progress::established;
    is_server_done = is_server_done || server->advance_handshake(sockets.second) == established;
    return client->advance_handshake(sockets.first) == established;
  }));
  sockets.first.set_filter(std::move(client));
  sockets.second.set_filter(std::move(server));
  return sockets;
}

TEST(Tls, DeliversAnyDivisionOfAStreamAcrossKeyUpdates) {
  const auto [client, server] = create_tls_pair(7);
  std::mt19937 random(3);
  std::string expected(12 * MiB, '\0');
  std::ranges::generate(expected, [&] { return static_cast<char>(random()); });
  std::string received(expected.size(), '\0');
  const auto draw_size = [&] { return 1 + random() % (std::size_t{1} << random() % 20); };
  ConstBytes unsent = to_bytes(expected);
  for (Bytes unfilled = std::as_writable_bytes(std::span(received)); !unfilled.empty();) {
    // Sending until the socket is full exercises the withheld byte.
    for (os::IoResult count = 1; !unsent.empty() && count != 0U; unsent = unsent.subspan(*count)) {
      const ConstBytes head = slice(unsent, 0, draw_size());
      count = client.send(head, slice(unsent, head.size(), draw_size() - 1));
      ASSERT_TRUE(count);
    }
    const os::IoResult count = server.receive(slice(unfilled, 0, draw_size()));
    ASSERT_TRUE(count);
    unfilled = unfilled.subspan(*count);
  }
  EXPECT_TRUE(received == expected);
}

TEST(Tls, UpdatesItsKeyAndBuffersOneBatchWhateverTheMessageSize) {
  constexpr std::size_t record_bytes = 16 * KiB;
  constexpr std::size_t record_overhead = 22;
  constexpr std::size_t key_update_bytes = record_overhead + 5;
  constexpr std::size_t records_per_key = 4;
  const auto [client, server] = create_tls_pair(records_per_key);
  const std::vector<std::byte> message(64 * MiB);
  const std::size_t consumed_bytes = client.send(message).value() + 1;
  ASSERT_LT(consumed_bytes, message.size());

  std::vector<std::byte> buffer(MiB);
  std::size_t ciphertext_bytes = 0;
  const auto drain_socket = [&] {
    while (server.wait(os::Interest::read, Millis(250)))
      ciphertext_bytes += server.receive_unfiltered(buffer).value();
  };
  drain_socket();
  EXPECT_LE(consumed_bytes, ciphertext_bytes + tcp::Tls::max_batch_bytes);
  while (client.send(std::span(message).first(1)) == 0U) drain_socket();
  drain_socket();
  const std::size_t record_count = consumed_bytes / record_bytes;
  EXPECT_EQ(ciphertext_bytes, consumed_bytes + record_count * record_overhead +
                                  record_count / records_per_key * key_update_bytes);
}

TEST(Tls, DeliversNothingFromAnInjectedRecordOnAndAlertsTheSender) {
  const auto [client, server] = create_tls_pair(tcp::Tls::default_records_per_key);
  ASSERT_EQ(client.send(to_bytes("first")), 5U);
  std::ignore = client.send_unfiltered(to_bytes("\x17\x03\x03\x01\x01" + std::string(257, 'x')));
  ASSERT_EQ(client.send(to_bytes("second")), 6U);
  for (const auto& [socket, expected] : {std::pair{&server, "first"}, {&client, ""}}) {
    std::string received;
    std::array<std::byte, 512> block{};
    os::IoResult count;
    EXPECT_TRUE(wait_until([&] {
      count = socket->receive(block);
      received += to_string_view({block.data(), count.value_or(0)});
      return !count;
    }));
    EXPECT_EQ(received, expected);
    EXPECT_EQ(count, std::unexpected(os::get_protocol_error()));
  }
}

}  // namespace
}  // namespace unisono::testing
