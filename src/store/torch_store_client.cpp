#include "store/torch_store_client.hpp"

#include <list>

#include "base/poll_until.hpp"
#include "base/text.hpp"
#include "base/wire.hpp"
#include "net/host_resolver.hpp"

namespace unisono {

using torch_protocol::Command;
using torch_protocol::encode_number;
using torch_protocol::encode_string;

std::unique_ptr<TorchStoreClient> TorchStoreClient::connect(const os::Address& server,
                                                            BootstrapDeadline& deadline) {
  HostResolver resolver(server.host);
  while (true) {
    while (resolver.get_addresses(tick_interval).empty()) {
      deadline.check([&] { return resolver.describe_awaited(); });
      std::this_thread::sleep_for(tick_interval);
    }
    std::list<os::Socket> sockets;
    for (const std::string& host : resolver.get_addresses(Millis(0)))
      sockets.push_back(os::Socket::connect({host, server.port}));
    std::unique_ptr<TorchStoreClient> client;
    bool is_refused = false;
    const auto has_ended = [&](os::Socket& socket) {
      const bool is_writable = socket.wait(os::Interest::write, Millis(0));
      const int status = socket.get_status();
      is_refused |= os::is_connection_refused(status);
      if (status == 0 && is_writable && !client)
        client = std::make_unique<TorchStoreClient>(std::move(socket), deadline);
      return status != 0 || is_writable;
    };
    poll_until(Instant::max(), tick_interval, [&] {
      deadline.check([&] { return "the TCPStore at " + server.to_string(); });
      sockets.remove_if(has_ended);
      return client || sockets.empty();
    });
    if (client || is_refused) return client;
    std::this_thread::sleep_for(response_timeout);
  }
}

TorchStoreClient::TorchStoreClient(os::Socket socket, BootstrapDeadline& deadline)
    : socket_(std::move(socket)),
      description_("the TCPStore at " + socket_.get_peer_address().to_string()),
      deadline_(deadline) {
  send_request(Command::validate,
               wire::Writer().write_integer(torch_protocol::magic_number).take_data());
}

void TorchStoreClient::set(std::string_view key, std::string_view value) {
  send_request(Command::set, encode_string(key) + encode_string(value));
}

// It polls, since cancelling a `wait` request takes a second exchange that races with the first.
std::optional<std::string> TorchStoreClient::get(std::string_view key, Millis timeout) {
  const auto exists = [&] {
    send_request(Command::check, encode_number(1) + encode_string(key));
    return receive_bytes(1)[0] == torch_protocol::keys_ready;
  };
  if (!poll_until(deadline_after(timeout), tick_interval, exists)) return std::nullopt;
  send_request(Command::get, encode_string(key));
  const auto size = static_cast<std::size_t>(receive_number());
  if (size > KeyValueStore::max_value_bytes)
    throw_error(ErrorKind::system, "{} sent a value of {} bytes", description_, size);
  return receive_bytes(size);
}

std::int64_t TorchStoreClient::add(std::string_view key, std::int64_t amount) {
  send_request(Command::add, encode_string(key) + encode_number(amount));
  return receive_number();
}

void TorchStoreClient::send_request(Command command, std::string_view arguments) {
  const std::string request = static_cast<char>(command) + std::string(arguments);
  for (ConstBytes rest = to_bytes(request); !rest.empty();)
    rest = rest.subspan(check_transfer(socket_.send(rest), os::Interest::write));
}

std::string TorchStoreClient::receive_bytes(std::size_t size) {
  std::string data(size, '\0');
  for (Bytes rest = std::as_writable_bytes(std::span(data)); !rest.empty();)
    rest = rest.subspan(check_transfer(socket_.receive(rest), os::Interest::read));
  return data;
}

std::int64_t TorchStoreClient::receive_number() {
  return wire::Reader(receive_bytes(sizeof(std::int64_t))).read_integer<std::int64_t>();
}

std::size_t TorchStoreClient::check_transfer(os::IoResult result, os::Interest interest) {
  if (!result) {
    throw_error(ErrorKind::peer_lost, "lost {}: {}", description_,
                os::describe_error(result.error()));
  }
  // A timeout's message makes requests too, so only a stalled request may check the deadline.
  if (*result == 0 && !socket_.wait(interest, 4 * response_timeout))
    deadline_.check([&] { return description_ + " to answer"; });
  return *result;
}

}  // namespace unisono
