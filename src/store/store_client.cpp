#include "store/store_client.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>

#include "base/text.hpp"
#include "base/wire.hpp"
#include "net/dialer.hpp"
#include "net/tls.hpp"
#include "os/system.hpp"
#include "store/control_keys.hpp"
#include "store/key_value_map.hpp"

namespace unisono {
namespace {

/// Distinguishes another program's server from a proxy whose upstream has yet to start.
class ForeignServerDetector {
 public:
  /// Throws for another server. Warns once about a listener that may be either.
  void check_dialer(const tcp::Dialer& dialer, const StoreTarget& target) {
    using State = tcp::Handshake::State;
    const Instant now = Clock::now();
    const bool is_silent = dialer.has_any_ended(State::silent);
    if (!is_silent) silent_since_ = now;
    if (!is_silent && !dialer.has_any_ended(State::unavailable)) unanswered_since_ = now;
    // Beyond loopback, a silent listener is more likely a load balancer than another server.
    const bool is_foreign =
        dialer.has_any_ended(State::protocol_mismatch) ||
        (now - silent_since_ > confirmation_period &&
         std::ranges::all_of(target.addresses, os::is_loopback, &os::Address::host));
    if (dialer.has_any_ended(State::rejected) || (is_foreign && !target.is_guessed)) {
      throw_error(ErrorKind::system, "{} cannot use the store at {}", os::describe_process(),
                  dialer.describe_attempts());
    }
    if (!target.is_guessed && now - unanswered_since_ > confirmation_period &&
        !std::exchange(has_warned_, true)) {
      log_message(format_text(
          "{} is retrying the store at {}: either a proxy is waiting for the store to start, or "
          "a server that is not Unisono uses the port",
          os::describe_process(), dialer.describe_attempts()));
    }
  }

 private:
  static constexpr Millis confirmation_period{2500};
  Instant silent_since_ = Clock::now();
  Instant unanswered_since_ = silent_since_;
  bool has_warned_ = false;
};

// Keeps `sockets` open until this process exits, or the server closes them, or another client of
// the same `address` replaces them. They show the server that this process is still running.
void retain_connections(const os::Address& address, std::vector<os::Socket> sockets) {
  struct Registry {
    std::mutex mutex;
    std::multimap<std::string, os::Socket> sockets;
  };
  static auto* const registry = new Registry;  // Clients may be destroyed after static objects.
  const std::lock_guard lock(registry->mutex);
  std::erase_if(registry->sockets, [&](const auto& entry) {
    std::array<std::byte, 64> buffer{};
    return entry.first == address.to_string() || entry.second.is_forked() ||
           !entry.second.receive(buffer);
  });
  const std::string request = StoreRequest{Opcode::set, control_keys::detach}.encode();
  for (os::Socket& socket : sockets) {
    if (socket.send(to_bytes(request)) == request.size())
      registry->sockets.emplace(address.to_string(), std::move(socket));
  }
}

// On return, `target` holds the last result of `get_target`.
os::Socket dial_store(const std::function<StoreTarget()>& get_target, StoreTarget& target,
                      BootstrapDeadline& deadline, int identity) {
  os::Poller poller;
  os::Socket socket;
  std::optional<tcp::Dialer> dialer;
  ForeignServerDetector detector;
  for (Millis interval(1); !socket; interval = std::min(2 * interval, 2 * tick_interval)) {
    if (auto current_target = get_target(); !dialer || current_target != target) {
      target = std::move(current_target);
      dialer.emplace(poller, tcp::Routes{target.addresses}, target.get_credentials(identity),
                     target.identity, Clock::now(),
                     [&](auto connection) { socket = connection->release(); });
      dialer->enable_answer_timeout();
    }
    detector.check_dialer(*dialer, target);
    deadline.check([&] {
      return target.addresses.empty() ? target.awaited
                                      : "the store at " + dialer->describe_attempts();
    });
    poller.wait(std::min(time_until(dialer->process_timers(Clock::now())), interval));
  }
  return socket;
}

class StoreClient final : public KeyValueStore {
 public:
  StoreClient(os::Socket socket, StoreTarget target, Options options, int identity)
      : address_(socket.get_peer_address()),
        target_(std::move(target)),
        options_(std::move(options)),
        identity_(identity) {
    target_.addresses = {address_};
    target_.is_guessed = true;  // The server is authenticated, so a missing reply means it is busy.
    idle_sockets_.push_back(std::move(socket));
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): only allocation can throw.
  ~StoreClient() override {
    std::erase_if(idle_sockets_, [](const os::Socket& socket) { return socket.is_forked(); });
    if (is_process_registered_ && !idle_sockets_.empty())
      retain_connections(address_, std::move(idle_sockets_));
  }

  [[nodiscard]] bool is_interruptible() const override { return true; }

 private:
  // Each request uses its own connection, so that a blocking get does not delay other threads.
  StoreReply execute(const StoreRequest& request) override {
    if (request.key == control_keys::register_process) is_process_registered_ = true;
    os::Socket socket = take_idle_socket();
    if (!socket) socket = open_connection();
    const Millis wait(request.is_blocking() ? request.number : 0);
    const Instant deadline = deadline_after(options_.timeout, deadline_after(wait));

    const std::string encoded = request.encode();
    transfer_bytes(socket, os::Interest::write, encoded.size(), deadline, [&](std::size_t offset) {
      return socket.send(to_bytes(encoded).subspan(offset));
    });
    const std::string reply = read_reply(socket, deadline);
    {
      const std::lock_guard lock(mutex_);
      idle_sockets_.push_back(std::move(socket));
    }
    wire::Reader reader(reply);
    const auto kind = static_cast<ReplyKind>(reader.read_integer<std::uint8_t>());
    if (kind == ReplyKind::error)
      throw Error(ErrorKind::invalid_argument, std::string(reader.read_string()));
    return kind == ReplyKind::value ? StoreReply(reader.read_string()) : std::nullopt;
  }

  std::string read_reply(const os::Socket& socket, Instant deadline) const {
    constexpr std::size_t header_bytes = 5;
    std::string reply(256, '\0');  // Most replies fit in the first read.
    std::size_t received = 0;
    const auto read = [&](std::size_t /*offset*/) {
      const auto count = socket.receive(std::as_writable_bytes(std::span(reply)).subspan(received));
      received += count.value_or(0);
      return count;
    };
    transfer_bytes(socket, os::Interest::read, header_bytes, deadline, read);
    const std::size_t size = wire::load<std::uint32_t>(to_bytes(reply).data() + 1);
    if (size > max_value_bytes || received > header_bytes + size) {
      throw_error(ErrorKind::system, "the store at {} sent a malformed reply",
                  address_.to_string());
    }
    reply.resize(header_bytes + size);
    transfer_bytes(socket, os::Interest::read, reply.size() - received, deadline, read);
    return reply;
  }

  template <class Transfer>
  void transfer_bytes(const os::Socket& socket, os::Interest interest, std::size_t size,
                      Instant deadline, Transfer transfer_some) const {
    Backoff backoff(store_backoff);
    for (std::size_t offset = 0; offset < size;) {
      const os::IoResult count = transfer_some(offset);
      if (!count) {
        throw_error(ErrorKind::peer_lost, "lost the store at {}: {}", address_.to_string(),
                    os::is_closed_by_peer(count.error())
                        ? "the process that hosted it has exited"
                        : tcp::describe_stream_error(count.error()));
      }
      offset += *count;
      if (*count != 0 || backoff.pause()) continue;
      if (Clock::now() >= deadline) {
        throw_error(ErrorKind::timeout, "the store at {} has not answered for {} s",
                    address_.to_string(), to_seconds(options_.timeout));
      }
      const auto& check = options_.check_interrupt;
      if (!socket.wait(interest, check ? 2 * tick_interval : time_until(deadline)) && check)
        check();
    }
  }

  os::Socket take_idle_socket() {
    const std::lock_guard lock(mutex_);
    std::erase_if(idle_sockets_, [](const os::Socket& socket) { return socket.is_forked(); });
    if (idle_sockets_.empty()) return {};
    os::Socket socket = std::move(idle_sockets_.back());
    idle_sockets_.pop_back();
    return socket;
  }

  [[nodiscard]] os::Socket open_connection() const {
    BootstrapDeadline deadline("a client", options_);
    deadline.restart(Millis(30'000));
    StoreTarget target;
    return dial_store([&] { return target_; }, target, deadline, identity_);
  }

  const os::Address address_;
  StoreTarget target_;
  const Options options_;
  const int identity_;
  std::atomic<bool> is_process_registered_{false};
  std::mutex mutex_;
  std::vector<os::Socket> idle_sockets_;
};

}  // namespace

ConnectedStore connect_store(const std::function<StoreTarget()>& get_target,
                             BootstrapDeadline& deadline, int identity) {
  StoreTarget target;
  os::Socket socket = dial_store(get_target, target, deadline, identity);
  os::Address address = socket.get_peer_address();
  return {std::make_shared<StoreClient>(std::move(socket), std::move(target),
                                        deadline.get_options(), identity),
          std::move(address)};
}

}  // namespace unisono
