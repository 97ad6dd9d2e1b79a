#include "bootstrap/torch_store_probe.hpp"

#include <algorithm>
#include <array>

#include "base/wire.hpp"
#include "store/bootstrap_deadline.hpp"
#include "store/torch_protocol.hpp"

namespace unisono {
namespace {

using torch_protocol::Command;

constexpr std::uint32_t ping_nonce = 0x6f6e7573;
constexpr Millis attempt_timeout{2000};

std::string make_probe_request() {
  wire::Writer writer;
  writer.write_integer(std::to_underlying(Command::validate))
      .write_integer(torch_protocol::magic_number)
      .write_integer(std::to_underlying(Command::ping))
      .write_integer(ping_nonce)
      .write_integer(std::to_underlying(Command::check));
  return writer.take_data() + torch_protocol::encode_number(1) +
         torch_protocol::encode_string(torch_protocol::rank_count_key);
}

// Only Unisono's server has the key that the request checks.
std::string make_torch_server_reply() {
  return wire::Writer().write_integer(ping_nonce).take_data() + torch_protocol::keys_not_ready;
}

}  // namespace

TorchStoreRequiredError::TorchStoreRequiredError(bool is_trusted_store)
    : Error(ErrorKind::mismatch, std::string(bootstrap_error_prefix).append(reason)),
      is_trusted(is_trusted_store) {}

bool TorchStoreProbe::poll(std::span<const os::Address> addresses) {
  const Instant now = Clock::now();
  if (!started_at_) started_at_ = now;
  for (Attempt& attempt : attempts_) {
    if (attempt.socket) advance_attempt(attempt);
    if (attempt.reply == make_torch_server_reply()) return true;
  }
  const bool is_pending = std::ranges::any_of(
      attempts_, [](const Attempt& attempt) { return static_cast<bool>(attempt.socket); });
  if (now - *started_at_ >= (is_pending ? attempt_timeout : tick_interval)) {
    started_at_ = now;
    attempts_.clear();
    for (const os::Address& address : addresses)
      attempts_.push_back({os::Socket::connect(address)});
  }
  return false;
}

void TorchStoreProbe::advance_attempt(Attempt& attempt) {
  os::Socket& socket = attempt.socket;
  if (!attempt.has_sent_request) {
    const bool is_writable = socket.wait(os::Interest::write, Millis(0));
    if (socket.get_status() != 0) {
      socket = {};
    } else if (is_writable) {
      attempt.has_sent_request = true;
      // The request fits in the send buffer of a new socket. The next receive reports any error.
      std::ignore = socket.send(to_bytes(make_probe_request()));
    }
    return;
  }
  std::array<std::byte, 16> buffer{};
  const os::IoResult count = socket.receive(buffer);
  attempt.reply += to_string_view({buffer.data(), count.value_or(0)});
  if (count && attempt.reply.size() < make_torch_server_reply().size()) return;
  if (attempt.reply == make_torch_server_reply())
    is_server_local_user_ = socket.is_peer_local_user();
  // A socket can connect to itself on a free ephemeral port. TIME_WAIT would then block bind().
  if (socket.get_local_address() == socket.get_peer_address()) socket.reset_on_close();
  socket = {};
}

}  // namespace unisono
