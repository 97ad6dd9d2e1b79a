#include "transport/tcp/tcp_link.hpp"

#include <uv.h>

#include <bit>

#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

class FailingFilter final : public os::Socket::Filter {
 public:
  FailingFilter(int send_status, int receive_status)
      : send_status_(send_status), receive_status_(receive_status) {}

  os::IoResult send(const os::Socket& /*socket*/, ConstBytes /*head*/,
                    ConstBytes /*tail*/) override {
    return std::unexpected(send_status_);
  }
  os::IoResult receive(const os::Socket& /*socket*/, Bytes /*into*/) override {
    return std::unexpected(receive_status_);
  }

 private:
  int send_status_;
  int receive_status_;
};

// What a write and then a read return after a timeout: on macOS, on Windows and on Linux.
TEST(TcpLink, DoesNotReportATimeoutAsAnExitOnAnySystem) {
  for (const auto& [send_status, receive_status] : {std::pair{UV_EPIPE, UV_ETIMEDOUT},
                                                    {UV_ECONNABORTED, UV_ECONNABORTED},
                                                    {UV_ETIMEDOUT, UV_EOF}}) {
    os::Poller poller;
    tcp::TcpLink link;
    os::Socket socket = os::Socket::listen({os::loopback, 0});
    socket.set_filter(std::make_unique<FailingFilter>(send_status, receive_status));
    link.attach(std::make_unique<os::PolledSocket>(poller, std::move(socket)));
    link.send({}, nullptr);
    EXPECT_EQ(link.peek(), nullptr);
    EXPECT_TRUE(link.is_disconnected());
    EXPECT_FALSE(link.has_exited()) << link.get_disconnect_reason();
  }
}

#ifdef _WIN32
// The parent holds a duplicate of the socket, so the end of this process does not end the stream.
TEST(WindowsSocket, IsShutDownWhenItsProcessExitsWithoutCleanup) {
  if (const auto port = os::get_environment_variable("UNISONO_TESTS_PARENT_PORT")) {
    const auto connect_socket = std::bit_cast<std::intptr_t (*)(std::uint16_t)>(
        GetProcAddress(LoadLibraryA("socket_module.dll"), "connect_socket"));
    const std::intptr_t socket = connect_socket(static_cast<std::uint16_t>(std::stoi(*port)));
    HANDLE parent = OpenProcess(PROCESS_DUP_HANDLE, FALSE, uv_os_getppid());
    HANDLE duplicate = nullptr;
    std::_Exit(DuplicateHandle(GetCurrentProcess(), reinterpret_cast<HANDLE>(socket), parent,
                               &duplicate, 0, FALSE, DUPLICATE_SAME_ACCESS) == 0);
  }
  const auto listener = os::Socket::listen({os::loopback, 0});
  os::ProcessSupervisor children;
  children.spawn({os::to_utf8(os::get_executable_path()), "--gtest_filter=WindowsSocket.*"},
                 {{"UNISONO_TESTS_PARENT_PORT", std::to_string(listener.get_port())},
                  {"GTEST_TOTAL_SHARDS", "1"},
                  {"GTEST_SHARD_INDEX", "0"}});
  while (children.get_exited_indices().empty()) children.wait(1s);
  ASSERT_FALSE(children.get_exit(0)->has_failed());
  const os::Socket connection = listener.accept();
  connection.wait(os::Interest::read, 10s);
  std::array<std::byte, 1> block{};
  EXPECT_EQ(connection.receive(block), std::unexpected(UV_EOF));
}
#endif

}  // namespace
}  // namespace unisono::testing
