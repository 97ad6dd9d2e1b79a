// Socket readiness notification on libuv's event loop.
#pragma once

#include <functional>
#include <memory>

#include "base/time.hpp"
#include "os/socket.hpp"

struct uv_loop_s;

namespace unisono::os {

/// Only wake() is thread-safe.
class Poller {
 public:
  Poller();
  ~Poller();

  /// Runs the callbacks of ready sockets. If none is ready, blocks for up to `timeout`.
  void wait(Millis timeout);
  /// Ends the current wait(), or the next.
  void wake();
  uv_loop_s* get_loop();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// A socket registered with a Poller, which must outlive it.
class PolledSocket {
 public:
  PolledSocket(Poller& poller, Socket socket);
  ~PolledSocket();

  [[nodiscard]] const Socket& get_socket() const { return socket_; }
  Socket& get_socket() { return socket_; }
  /// Stops polling permanently and returns the socket.
  Socket release();
  /// `callback` may destroy this object, and must not throw.
  void set_ready_callback(std::function<void()> callback);
  /// Level-triggered. A socket error resets the interest to none.
  void set_interest(Interest interest);

 private:
  struct Handle;
  Socket socket_;
  Handle* handle_;  // Freed by libuv's close callback.
};

}  // namespace unisono::os
