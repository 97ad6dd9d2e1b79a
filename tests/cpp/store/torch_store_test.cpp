// Invalid and fragmented input. The Python tests compare the server with PyTorch's own.
#include "base/wire.hpp"
#include "bootstrap/torch_store_probe.hpp"
#include "store/control_keys.hpp"
#include "store/torch_protocol.hpp"
#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

using torch_protocol::Command;
using torch_protocol::encode_number;
using torch_protocol::encode_string;

std::string encode_command(Command command) { return {static_cast<char>(command)}; }

std::string encode_validation(std::uint32_t magic_number = torch_protocol::magic_number) {
  return encode_command(Command::validate) + wire::Writer().write_integer(magic_number).take_data();
}

class TorchClients : public ::testing::Test {
 protected:
  void enable_service() { store_->set(control_keys::torch_hosts, ""); }

  /// Sends `data` one byte at a time. Returns nullopt if the server disconnects.
  [[nodiscard]] std::optional<std::string> exchange_bytes(std::string_view data,
                                                          std::size_t reply_bytes) const {
    const os::Socket socket = os::Socket::connect({os::loopback, server_.port()});
    socket.wait(os::Interest::write, test_timeout);
    for (std::size_t offset = 0; offset < data.size(); ++offset) {
      std::ignore = socket.send(to_bytes(data.substr(offset, 1)));
      std::this_thread::sleep_for(100us);
    }
    std::string reply;
    while (reply.size() < reply_bytes && socket.wait(os::Interest::read, test_timeout)) {
      std::array<std::byte, 64> buffer{};
      const os::IoResult count = socket.receive(buffer);
      if (!count) return std::nullopt;
      reply += to_string_view({buffer.data(), *count});
    }
    return reply;
  }

  StoreServer server_{os::loopback, 0, "secret"};
  std::shared_ptr<KeyValueStore> store_ =
      KeyValueStore::connect(os::loopback, server_.port(), "secret", test_timeout);
};

TEST_F(TorchClients, AreRefusedUntilTheServiceIsEnabled) {
  const std::string request = encode_validation() + encode_command(Command::count_keys);
  EXPECT_EQ(exchange_bytes(request, 8), std::nullopt);
  enable_service();
  EXPECT_EQ(exchange_bytes(request, 8), encode_number(0));
}

TEST_F(TorchClients, HaveSeparateKeys) {
  enable_service();
  store_->set("key", "secret value");
  const std::string get = encode_command(Command::get) + encode_string("key");
  const std::string set = encode_command(Command::set) + encode_string("key") + encode_string("x");
  EXPECT_EQ(exchange_bytes(encode_validation() + get + set + get, 17),
            encode_string("") + encode_string("x"));
  EXPECT_EQ(store_->get("key", 0ms), "secret value");
}

TEST_F(TorchClients, AreDisconnectedAfterAnInvalidRequest) {
  enable_service();
  const std::string count = encode_command(Command::count_keys);
  for (const std::string& request :
       {encode_validation(1) + count, encode_validation() + "\x7f",
        encode_validation() + encode_command(Command::get) + encode_number(-1),
        encode_validation() + encode_command(Command::wait) + encode_number(1 << 30)})
    EXPECT_EQ(exchange_bytes(request, 8), std::nullopt);
  EXPECT_EQ(exchange_bytes(encode_validation() + count, 8), encode_number(0));
}

TEST_F(TorchClients, ProbeDoesNotReportUnisonosServer) {
  enable_service();
  TorchStoreProbe probe;
  const std::array addresses{os::Address{os::loopback, server_.port()}};
  for (int i = 0; i < 20; ++i) {
    EXPECT_FALSE(probe.poll(addresses));
    std::this_thread::sleep_for(10ms);
  }
}

}  // namespace
}  // namespace unisono::testing
