#pragma once

#include <utility>

#include "os/socket.hpp"

namespace unisono::testing {

/// The two ends of a new loopback connection.
inline std::pair<os::Socket, os::Socket> create_socket_pair() {
  const os::Socket listener = os::Socket::listen({os::loopback, 0});
  os::Socket client = os::Socket::connect(listener.get_local_address());
  listener.wait(os::Interest::read, Millis(60'000));
  client.wait(os::Interest::write, Millis(60'000));
  os::Socket server = listener.accept();
  // Without TIME_WAIT, thousands of pairs do not exhaust the ports.
  client.reset_on_close();
  return {std::move(client), std::move(server)};
}

}  // namespace unisono::testing
