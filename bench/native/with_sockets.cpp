// The lower bound for TCP: two ranks exchange bytes over one loopback connection, busy-polling
// non-blocking calls, with no header and no reduction.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/bytes.hpp"
#include "base/text.hpp"
#include "timer.hpp"
#include "unisono/unisono.hpp"

namespace unisono::cli {
namespace {

template <class Result>
Result check_result(Result result, const char* function_name) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), function_name);
  return result;
}

class SocketBackend final : public BenchBackend {
 public:
  /// `group` is used only to broadcast the port number.
  explicit SocketBackend(Group group) {
    rank = group.rank();
    size = group.size();
    if (size != 2) return;
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    auto* name = reinterpret_cast<sockaddr*>(&address);
    socklen_t length = sizeof address;
    socket_ = check_result(socket(AF_INET, SOCK_STREAM, 0), "socket");
    if (rank == 0) {
      check_result(bind(socket_, name, length), "bind");
      check_result(listen(socket_, 1), "listen");
      check_result(getsockname(socket_, name, &length), "getsockname");
    }
    group.broadcast({&address.sin_port, 1}, 0);
    if (rank == 0) {
      const int listener = socket_;
      socket_ = check_result(accept(listener, nullptr, nullptr), "accept");
      close(listener);
    } else {
      check_result(connect(socket_, name, length), "connect");
    }
    const int enabled = 1;
    check_result(setsockopt(socket_, IPPROTO_TCP, TCP_NODELAY, &enabled, sizeof enabled),
                 "setsockopt");
  }
  SocketBackend(const SocketBackend&) = delete;
  SocketBackend& operator=(const SocketBackend&) = delete;
  ~SocketBackend() override { close(socket_); }

  void run_operation(BenchOperation operation, const Buffer& input, const Buffer& output,
                     ReduceOp /*op*/) override {
    if (operation != BenchOperation::exchange || size != 2)
      throw_error(ErrorKind::invalid_argument, "raw sockets support only exchange on 2 ranks");
    ConstBytes unsent(static_cast<const std::byte*>(input.data), input.bytes());
    Bytes unfilled(static_cast<std::byte*>(output.data), output.bytes());
    while (!unsent.empty() || !unfilled.empty()) {
      if (!unsent.empty())
        consume_bytes(unsent, send(socket_, unsent.data(), unsent.size(), MSG_DONTWAIT));
      if (!unfilled.empty())
        consume_bytes(unfilled, recv(socket_, unfilled.data(), unfilled.size(), MSG_DONTWAIT));
    }
  }

  double reduce_max(double value) override {
    double remote_value = 0;
    run_operation(BenchOperation::exchange, {&value, 1}, {&remote_value, 1}, {});
    return std::max(value, remote_value);
  }

 private:
  static void consume_bytes(auto& remaining, ssize_t result) {
    if (result == 0) throw std::runtime_error("the peer closed the connection");
    if (result < 0 && (errno == EAGAIN || errno == EINTR)) return;
    remaining = remaining.subspan(static_cast<std::size_t>(check_result(result, "send or recv")));
  }

  int socket_ = -1;
};

}  // namespace
}  // namespace unisono::cli

int main(int /*count*/, char** arguments) {
  unisono::cli::SocketBackend backend(unisono::Group::from_environment());
  return serve_requests(backend, arguments[1]);
}
