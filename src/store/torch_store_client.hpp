// A client of PyTorch's TCPStore, with the requests that bootstrap needs.
#pragma once

#include "os/socket.hpp"
#include "store/bootstrap_deadline.hpp"
#include "store/torch_protocol.hpp"
#include "unisono/store.hpp"

namespace unisono {

/// Not thread-safe. Its keys lack the "/" that PyTorch's clients prepend, so they cannot collide.
class TorchStoreClient final : public Store {
 public:
  /// Returns null if `server.host`, which may be a name, refuses the connection.
  /// `deadline` must outlive the client.
  static std::unique_ptr<TorchStoreClient> connect(const os::Address& server,
                                                   BootstrapDeadline& deadline);
  TorchStoreClient(os::Socket socket, BootstrapDeadline& deadline);

  void set(std::string_view key, std::string_view value) override;
  std::optional<std::string> get(std::string_view key, Millis timeout) override;
  std::int64_t add(std::string_view key, std::int64_t amount) override;

 private:
  void send_request(torch_protocol::Command command, std::string_view arguments);
  std::string receive_bytes(std::size_t size);
  std::int64_t receive_number();
  /// Returns the number of bytes in `result`, after waiting for the socket if there are none.
  std::size_t check_transfer(os::IoResult result, os::Interest interest);

  const os::Socket socket_;
  const std::string description_;
  BootstrapDeadline& deadline_;
};

}  // namespace unisono
