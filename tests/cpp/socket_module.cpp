// A DLL that contains the library's sockets, as the Python modules and unisono.dll do. Wine runs a
// DLL's TLS callbacks at process exit, but not an executable's.
#include "os/socket.hpp"

/// Returns the handle of a socket that is connected to `port`, and that is never closed.
extern "C" __declspec(dllexport) std::intptr_t connect_socket(std::uint16_t port) {
  namespace os = unisono::os;
  const auto* socket = new os::Socket(os::Socket::connect({os::loopback, port}));
  socket->wait(os::Interest::write, std::chrono::minutes(1));
  return socket->get_handle();
}
