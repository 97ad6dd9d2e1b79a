#include <fstream>

#include "base/bytes.hpp"
#include "net/acceptor.hpp"
#include "net/listener.hpp"
#include "os/socket.hpp"
#include "os/system.hpp"
#include "store/file_store.hpp"
#include "support/ranks.hpp"
#include "support/socket_pair.hpp"

namespace unisono::testing {
namespace {

std::shared_ptr<KeyValueStore> connect_to(const StoreServer& server, const char* key = "secret") {
  return KeyValueStore::connect(os::loopback, server.port(), key, test_timeout);
}

class Stores : public ::testing::TestWithParam<std::string> {
 protected:
  /// Opens a new client of the same store.
  std::shared_ptr<KeyValueStore> open_client() {
    if (GetParam() == "file") return KeyValueStore::in_file(directory_.path / "store");
    if (GetParam() == "tcp") return connect_to(server_);
    return memory_;
  }

 private:
  TemporaryDirectory directory_;
  StoreServer server_{os::loopback, 0, "secret"};
  std::shared_ptr<KeyValueStore> memory_ = KeyValueStore::in_memory();
};

TEST_P(Stores, WritesAreVisibleToOtherClients) {
  const auto a = open_client();
  const auto b = open_client();
  const std::string binary("\0\xff\r\n", 4);
  const std::string large(5 * MiB, 'x');
  EXPECT_EQ(b->get("key", 0ms), std::nullopt);
  a->set("key", binary);
  a->append("key", large);
  EXPECT_TRUE(b->get("key", 0ms) == binary + large);
  EXPECT_EQ(b->compare_set("new", "wrong", "1"), std::nullopt);
  EXPECT_EQ(b->compare_set("new", "", "1"), "1");
  EXPECT_EQ(a->compare_set("new", "2", "3"), "1");
  EXPECT_EQ(a->add("new", -5), -4);
  EXPECT_EQ(a->key_count(), 2);
  EXPECT_TRUE(b->erase("key"));
  EXPECT_FALSE(a->erase("key"));
}

TEST_P(Stores, AddIsAtomicAndSetWakesWaiters) {
  run_threads(4, [&](int /*index*/) {
    const auto store = open_client();
    for (int i = 0; i < 50; ++i) {
      if (store->add("count", 1) == 200) store->set("last", "done");
    }
    EXPECT_EQ(store->get("last", test_timeout), "done");
    EXPECT_EQ(store->get("never", 20ms), std::nullopt);
  });
}

TEST_P(Stores, ListsTheKeysOfItsPrefix) {
  const auto store = open_client();
  for (const char* key : {"b/2", "a", "b/1", "c"}) store->set(key, "");
  store->push_to_queue("b/queue", "");
  using Keys = std::vector<std::string>;
  EXPECT_EQ(open_client()->list_keys(), (Keys{"a", "b/1", "b/2", "c"}));
  EXPECT_EQ(KeyValueStore::prefixed(open_client(), "b/")->list_keys(), (Keys{"1", "2"}));
}

TEST_P(Stores, QueuesAreOrderedAndIndependentOfValues) {
  const auto a = open_client();
  const auto b = open_client();
  EXPECT_EQ(b->pop_from_queue("queue", 20ms), std::nullopt);
  a->push_to_queue("queue", "first");
  a->push_to_queue("queue", "");
  EXPECT_EQ(b->get_queue_size("queue"), 2);
  EXPECT_TRUE(b->wait_for_key("queue", 0ms));
  EXPECT_EQ(b->get("queue", 0ms), std::nullopt);
  EXPECT_EQ(b->pop_from_queue("queue", 0ms), "first");
  EXPECT_EQ(a->pop_from_queue("queue", 0ms), "");
  EXPECT_EQ(b->get_queue_size("queue"), 0);
  EXPECT_FALSE(b->wait_for_key("queue", 20ms));
}

TEST_P(Stores, EachQueueElementReachesOneBlockedConsumer) {
  constexpr int consumer_count = 3;
  constexpr int elements_per_consumer = 8;
  std::array<std::atomic<int>, consumer_count * elements_per_consumer> delivery_counts{};
  run_threads(consumer_count + 1, [&](int index) {
    const auto store = open_client();
    if (index == consumer_count) {
      for (std::size_t element = 0; element < delivery_counts.size(); ++element) {
        std::this_thread::sleep_for(1ms);
        store->push_to_queue("queue", std::to_string(element));
      }
      return;
    }
    for (int i = 0; i < elements_per_consumer; ++i)
      ++delivery_counts.at(std::stoul(store->pop_from_queue("queue", test_timeout).value_or("")));
  });
  for (const auto& count : delivery_counts) EXPECT_EQ(count, 1);
}

TEST_P(Stores, RemainUsableAfterAnInvalidRequest) {
  const auto store = open_client();
  store->set("text", "words");
  EXPECT_THAT(expect_error_message(ErrorKind::invalid_argument, [&] { store->add("text", 1); }),
              HasSubstr("holds no number"));
  EXPECT_THAT(expect_error_message(ErrorKind::invalid_argument,
                                   [&] { store->set(std::string(5000, 'k'), ""); }),
              HasSubstr("over the limit of 4096"));
  EXPECT_EQ(open_client()->get("text", 0ms), "words");
}

INSTANTIATE_TEST_SUITE_P(In, Stores, ::testing::Values("memory", "file", "tcp"),
                         [](const auto& entry) { return entry.param; });

TEST(FileStore, RecoversFromATruncatedRecord) {
  const TemporaryDirectory directory;
  const auto path = directory.path / "store";
  KeyValueStore::in_file(path)->set("kept", "1");
  KeyValueStore::in_file(path)->set("torn", std::string(100, 'x'));
  std::filesystem::resize_file(path, std::filesystem::file_size(path) - 30);
  KeyValueStore::in_file(path)->set("later", "2");
  const auto store = KeyValueStore::in_file(path);
  EXPECT_EQ(store->get("kept", 0ms), "1");
  EXPECT_EQ(store->get("torn", 0ms), std::nullopt);
  EXPECT_EQ(store->get("later", 0ms), "2");
}

TEST(FileStore, CanBeOpenedWhileItsLastUserRemovesIt) {
  const TemporaryDirectory directory;
  const auto path = directory.path / "store";
  run_threads(2, [&](int /*thread*/) {
    for (int i = 0; i < 200; ++i) {
      const auto first = open_transient_file_store(path);
      const std::string key = os::generate_random_hex(16);
      first->set(key, "set");
      ASSERT_EQ(open_transient_file_store(path)->get(key, 0ms), "set");
    }
  });
}

TEST(FileStore, DoesNotModifyAnUnrelatedFile) {
  const TemporaryDirectory directory;
  const auto path = directory.path / "thesis.txt";
  std::ofstream(path) << "Chapter 1";
  EXPECT_THAT(
      expect_error_message(ErrorKind::invalid_argument, [&] { KeyValueStore::in_file(path); }),
      HasSubstr("thesis.txt"));
  EXPECT_EQ(std::filesystem::file_size(path), 9U);
  EXPECT_THAT(
      expect_error_message(ErrorKind::system,
                           [&] { KeyValueStore::in_file(directory.path / "missing" / "store"); }),
      AllOf(HasSubstr("missing"), HasSubstr("no such file or directory")));
}

TEST(TcpStore, RejectsAWrongSecret) {
  const StoreServer server(os::loopback, 0, "secret");
  EXPECT_THAT(expect_error_message(ErrorKind::system, [&] { connect_to(server, "guess"); }),
              HasSubstr("another job's secret"));
}

TEST(TcpStore, ServesClientsDespiteInvalidAndIdleConnections) {
  const StoreServer server(os::loopback, 0, "secret");
  std::vector<os::Socket> unauthenticated_sockets;
  for (std::size_t i = 0; i < tcp::Acceptor::max_pending + 20; ++i) {
    const os::Socket& socket =
        unauthenticated_sockets.emplace_back(os::Socket::connect({os::loopback, server.port()}));
    socket.wait(os::Interest::write, test_timeout);
    if (i % 50 == 0) std::ignore = socket.send(to_bytes("GET / HTTP/1.1\r\n\r\n"));
  }
  EXPECT_EQ(connect_to(server)->add("n", 3), 3);
  std::array<std::byte, 256> buffer{};
  for (const std::size_t dropped : {0, 1}) {
    EXPECT_TRUE(wait_until([&] { return !unauthenticated_sockets[dropped].receive(buffer); }));
  }
}

// The injected function always succeeds, as bind() does beside another listener on macOS and
// Windows.
TEST(ExclusiveListener, RejectsAPortInUseThatBindWouldAccept) {
  const auto listen_without_conflict = [](const ListenHosts& /*hosts*/, const auto& /*ports*/) {
    return Listener::open({os::loopback});
  };
  // The local port of a connection is not free for another listener, and has none.
  const auto [client, server] = create_socket_pair();
  EXPECT_NO_THROW(listen_exclusively({os::loopback}, client.get_port(), listen_without_conflict));
  const os::Socket other_listener = os::Socket::listen({os::loopback, 0});
  for (const char* host : {os::loopback, ""}) {
    const auto listen = [&] {
      listen_exclusively({host}, other_listener.get_port(), listen_without_conflict);
    };
    EXPECT_THAT(expect_error_message(ErrorKind::system, listen),
                HasSubstr("address already in use"));
  }
}

TEST(TcpStore, ReportsThatTheServerHasExited) {
  std::optional<StoreServer> server(std::in_place, os::loopback, 0, "secret");
  const auto store = connect_to(*server);
  server.reset();
  EXPECT_THAT(expect_error_message(ErrorKind::peer_lost, [&] { store->get("key", test_timeout); }),
              HasSubstr("has exited"));
}

}  // namespace
}  // namespace unisono::testing
