#include <array>
#include <mutex>
#include <set>

#include "os/socket_calls.hpp"
#include "os/system.hpp"

const bool unisono::os::resets_sockets_at_exit = true;

namespace unisono::os::native {
namespace {

struct OpenSockets {
  std::mutex mutex;
  std::set<SOCKET> handles;
};

// Never destroyed, since it is used after the static destructors.
OpenSockets& get_open_sockets() {
  static auto* const sockets = new OpenSockets;
  return *sockets;
}

// Windows resets a socket that is open at exit, which discards data on both hosts. Unlike an atexit
// handler, a TLS callback also runs for _exit(). The other threads have been terminated by then, so
// the mutex may never be released.
void NTAPI close_sockets_at_exit(void* /*module*/, DWORD reason, void* /*reserved*/) {
  if (reason != DLL_PROCESS_DETACH) return;
  OpenSockets& sockets = get_open_sockets();
  const std::unique_lock lock(sockets.mutex, std::try_to_lock);
  if (!lock) return;
  for (const SOCKET socket : sockets.handles) {
    shutdown(socket, SD_SEND);
    closesocket(socket);
  }
  sockets.handles.clear();
}

std::intptr_t configure_socket(SOCKET socket) {
  if (socket == INVALID_SOCKET) return -1;
  {
    const std::lock_guard lock(get_open_sockets().mutex);
    get_open_sockets().handles.insert(socket);
  }
  SetHandleInformation(reinterpret_cast<HANDLE>(socket), HANDLE_FLAG_INHERIT, 0);
  u_long enabled = 1;
  ioctlsocket(socket, FIONBIO, &enabled);
  return static_cast<std::intptr_t>(socket);
}

// Lengths are 32 bits wide here. Frames and store values are far smaller.
WSABUF to_wsa_buffer(ConstBytes bytes) {
  return {static_cast<ULONG>(bytes.size()),
          reinterpret_cast<char*>(const_cast<std::byte*>(bytes.data()))};
}

}  // namespace

#ifdef _MSC_VER
#pragma comment(linker, "/INCLUDE:_tls_used")
#pragma comment(linker, "/INCLUDE:unisono_exit_callback")
#pragma section(".CRT$XLY", read)
#define UNISONO_TLS_CALLBACK __declspec(allocate(".CRT$XLY"))
#else
#define UNISONO_TLS_CALLBACK __attribute__((section(".CRT$XLY"), used))
#endif
extern "C" UNISONO_TLS_CALLBACK const PIMAGE_TLS_CALLBACK unisono_exit_callback =
    close_sockets_at_exit;

// Winsock's SO_REUSEADDR would let another process take the port.
const int listener_option = SO_EXCLUSIVEADDRUSE;
// TCP_KEEPIDLE, TCP_KEEPINTVL and TCP_KEEPCNT of Windows 10, which MinGW's headers lack.
const std::array<int, 3> keep_alive_options{3, 17, 16};
const int retransmission_option = 5;  // TCP_MAXRT
const int shut_down_sending = SD_SEND;

bool is_peer_unresponsive(SOCKET /*socket*/, int /*timeout_seconds*/) { return false; }

bool is_owned_by_user(const Address& /*source*/, const Address& /*destination*/) { return true; }

std::intptr_t open(int family) {
  static const int startup_status = [] {
    WSADATA data;
    return WSAStartup(MAKEWORD(2, 2), &data);
  }();
  check_status(uv_translate_sys_error(startup_status), "start Winsock");
  return configure_socket(WSASocketW(family, SOCK_STREAM, IPPROTO_TCP, nullptr, 0,
                                     WSA_FLAG_OVERLAPPED | WSA_FLAG_NO_HANDLE_INHERIT));
}

std::intptr_t accept(SOCKET listener) {
  return configure_socket(::accept(listener, nullptr, nullptr));
}

void close(SOCKET socket) {
  const std::lock_guard lock(get_open_sockets().mutex);
  if (get_open_sockets().handles.erase(socket) != 0) closesocket(socket);
}

std::ptrdiff_t send(SOCKET socket, ConstBytes head, ConstBytes tail) {
  std::array<WSABUF, 2> parts{to_wsa_buffer(head), to_wsa_buffer(tail)};
  DWORD sent = 0;
  if (WSASend(socket, parts.data(), tail.empty() ? 1 : 2, &sent, 0, nullptr, nullptr) != 0)
    return -1;
  return sent;
}

std::ptrdiff_t receive(SOCKET socket, Bytes buffer) {
  return ::recv(socket, reinterpret_cast<char*>(buffer.data()), static_cast<int>(buffer.size()), 0);
}

bool wait(SOCKET socket, Interest interest, int milliseconds) {
  WSAPOLLFD entry{socket, static_cast<SHORT>(interest == Interest::write ? POLLWRNORM : POLLRDNORM),
                  0};
  return WSAPoll(&entry, 1, milliseconds) > 0;
}

bool would_block() { return WSAGetLastError() == WSAEWOULDBLOCK; }

}  // namespace unisono::os::native
