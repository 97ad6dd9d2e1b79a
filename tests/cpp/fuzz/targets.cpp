#include "fuzz/targets.hpp"

#include <array>

#include "api/call.hpp"
#include "base/wire.hpp"
#include "bootstrap/node_list.hpp"
#include "config/url.hpp"
#include "net/handshake.hpp"
#include "runtime/progress_engine.hpp"
#include "store/key_value_map.hpp"
#include "store/torch_store_service.hpp"
#include "support/single_link_transport.hpp"
#include "support/socket_pair.hpp"
#include "transport/tcp/tcp_link.hpp"

namespace unisono::testing {
namespace {

void parse_requests(std::string_view input) {
  KeyValueMap table;
  while (const auto request = StoreRequest::decode(input)) table.apply(*request);
}

// Returns the input in short reads, and discards all writes.
class ReplayFilter final : public os::Socket::Filter {
 public:
  ReplayFilter(std::string_view input, int end_status)
      : remaining_(to_bytes(input)), end_status_(end_status) {}

  os::IoResult send(const os::Socket& /*socket*/, ConstBytes head, ConstBytes tail) override {
    return head.size() + tail.size();
  }
  os::IoResult receive(const os::Socket& /*socket*/, Bytes destination) override {
    if (remaining_.empty())
      return end_status_ == 0 ? os::IoResult(0) : std::unexpected(end_status_);
    const ConstBytes part =
        slice(remaining_, 0, std::min(destination.size(), 1 + remaining_.size() % 97));
    copy_bytes(destination.data(), part.data(), part.size());
    remaining_ = remaining_.subspan(part.size());
    return part.size();
  }

 private:
  ConstBytes remaining_;
  int end_status_;
};

os::Socket create_socket(std::string_view input, int end_status) {
  os::Socket socket = os::Socket::listen({os::loopback, 0});
  socket.set_filter(std::make_unique<ReplayFilter>(input, end_status));
  return socket;
}

// All that an unauthenticated client of PyTorch's TCPStore sends.
void parse_torch_requests(std::string_view input) {
  os::Poller poller;
  const auto service = std::make_unique<TorchStoreService>();
  service->add_session(std::make_unique<os::PolledSocket>(poller, create_socket("", 0)), input);
}

// The first byte selects the role and the Encryption. The rest is all that the peer sends.
void parse_handshake(std::string_view input) {
  if (input.empty()) return;
  const auto selector = static_cast<unsigned char>(input[0]);
  const tcp::Credentials credentials{tcp::Purpose::store, [](int /*identity*/) { return "secret"; },
                                     0, static_cast<Encryption>(selector / 3 % 3)};
  auto [peer, socket] = create_socket_pair();
  std::ignore = peer.send(to_bytes(input.substr(1)));
  peer.finish_sending();
  os::Poller poller;
  const tcp::Handshake handshake(poller, std::move(socket),
                                 static_cast<tcp::Handshake::Role>(selector % 3), credentials,
                                 [] {});
  while (handshake.get_state() <= tcp::Handshake::State::authenticating) poller.wait(tick_interval);
  if (handshake.get_state() == tcp::Handshake::State::authenticated) std::abort();
}

// Each role and Encryption, followed by the peer's greeting and its first TLS messages.
std::vector<std::string> create_handshake_corpus() {
  const auto [client_socket, server_socket] = create_socket_pair();
  const auto read_flight = [](const os::Socket& socket) {
    std::array<std::byte, 4 * KiB> block{};
    socket.wait(os::Interest::read, Millis(60'000));
    return std::string(to_string_view({block.data(), socket.receive(block).value()}));
  };
  const std::string key(tcp::hmac_bytes, 'k');
  std::ignore = tcp::Tls(tcp::Tls::Role::client, key).advance_handshake(client_socket);
  const std::string client_flight = read_flight(server_socket);
  std::ignore = client_socket.send(to_bytes(client_flight));
  server_socket.wait(os::Interest::read, Millis(60'000));
  std::ignore = tcp::Tls(tcp::Tls::Role::server, key).advance_handshake(server_socket);
  const std::string server_flight = read_flight(client_socket);

  wire::Writer fields;
  fields.write_integer(wire::version).write_integer(std::to_underlying(tcp::Purpose::store));
  fields.write_integer(std::to_underlying(tcp::TlsPolicy::optional)).write_integer<std::int32_t>(0);
  const std::string greeting = "UNISONO" + fields.take_data() + std::string(16, 'n') + "\r\n\r\n";
  std::vector<std::string> corpus{std::string(1, '\0') + "HTTP/1.1 503 Service Unavailable"};
  for (char selector = 0; selector < 6; ++selector)
    corpus.push_back(selector + greeting + (selector % 3 == 0 ? server_flight : client_flight));
  return corpus;
}

// Rank 0 has an all_reduce, a send and two receives pending, and the input is all that rank 1
// sends.
void parse_frames(std::string_view input) {
  os::Poller poller;
  tcp::TcpLink link;
  link.attach(
      std::make_unique<os::PolledSocket>(poller, create_socket(input, os::get_protocol_error())));
  link.attach_control(std::make_unique<os::PolledSocket>(poller, create_socket("H", 0)));
  SingleLinkTransport transport(link);
  ProgressEngine engine(transport);
  const std::array hosts{0, 1};
  const Topology topology(0, hosts);
  Tree tree;
  const auto communicator = engine.open({1, 0, {0, 1}, 64, 256});

  std::vector<float> numbers(4);
  Call call(communicator.get(), topology, tree, CallKind::all_reduce);
  call.set_input(numbers);
  call.set_output(numbers);
  call.set_extent(numbers.size());
  engine.start(call);
  std::array<std::vector<std::byte>, 3> buffers{
      std::vector<std::byte>(70'000), std::vector<std::byte>(8), std::vector<std::byte>(8)};
  std::array<Message, 3> messages{Message(communicator.get()), Message(communicator.get()),
                                  Message(communicator.get())};
  for (std::size_t i = 0; i < messages.size(); ++i) {
    messages[i].signature.kind = i == 0 ? CallKind::send : CallKind::receive;
    messages[i].rank = i == 2 ? -1 : 1;
    messages[i].data = buffers[i];
    messages[i].is_awaited = true;
    engine.start(messages[i]);
  }
  // The stream ends, so every operation must.
  for (std::size_t poll_count = 0; engine.is_busy(); ++poll_count) {
    if (!engine.poll()) engine.drain();
    if (poll_count > 10'000 + 4 * input.size()) std::abort();
  }
}

std::string encode_frame(FrameKind kind, std::uint64_t total_size, std::uint32_t size,
                         std::int32_t root_or_tag = 0, std::uint16_t type_bits = 0) {
  wire::Writer header;
  header.write_integer<std::uint64_t>(1)
      .write_integer(total_size)
      .write_integer<std::uint32_t>(kind == FrameKind::chunk ? 1 : 0)
      .write_integer(size)
      .write_integer(root_or_tag);
  return header.write_integer(type_bits)
             .write_integer(static_cast<std::uint8_t>(kind))
             .write_integer<std::uint8_t>(0)
             .take_data() +
         std::string(size, 'x');
}

}  // namespace

const std::vector<FuzzTarget>& get_fuzz_targets() {
  static const std::vector<FuzzTarget> targets{
      {"url",
       [](std::string_view input) { Url::parse(input); },
       {"tcp://[::1]:80?rank=1&world_size=2", "file://d:\\a%20b#c", "env://"}},
      {"node_list",
       [](std::string_view input) { expand_node_list(input); },
       {"n[008-010,15]x[1-2],gpu3 b"}},
      {"store",
       parse_requests,
       {StoreRequest{Opcode::set, "k", "1"}.encode() +
        StoreRequest{Opcode::add, "k", "", "", 5}.encode() +
        StoreRequest{Opcode::compare_set, "k", "2", "6"}.encode() +
        StoreRequest{Opcode::queue_push, "k", "3"}.encode() +
        StoreRequest{Opcode::queue_pop, "k"}.encode() + StoreRequest{Opcode::list_keys}.encode() +
        StoreRequest{Opcode::erase, "k"}.encode()}},
      {"torch_store",
       parse_torch_requests,
       {std::string(1, '\0') +
        wire::Writer().write_integer(torch_protocol::magic_number).take_data() + "\x0b" +
        torch_protocol::encode_number(1) + torch_protocol::encode_string("k") +
        torch_protocol::encode_string("v") + "\x04" + torch_protocol::encode_string("n") +
        torch_protocol::encode_number(5)}},
      {"handshake", parse_handshake, create_handshake_corpus()},
      {"frames",
       parse_frames,
       {encode_frame(FrameKind::chunk, 4, 16, -1, 0xb1) + encode_frame(FrameKind::eager, 8, 8) +
            encode_frame(FrameKind::cts, 0, 0) + encode_frame(FrameKind::rts, 8, 0) +
            encode_frame(FrameKind::rendezvous_data, 0, 8) + encode_frame(FrameKind::leave, 0, 0),
        encode_frame(FrameKind::probe, 5, 0, -1, 0xb1) +
            encode_frame(FrameKind::revoke, 0, 9, 1, 2)}},
  };
  return targets;
}

void run_fuzz_target(const FuzzTarget& target, std::string_view input) {
  try {
    target.parse(input);
  } catch (const Error&) {
    // A parser may reject its input.
  }
}

}  // namespace unisono::testing
