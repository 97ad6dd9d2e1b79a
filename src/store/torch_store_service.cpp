#include "store/torch_store_service.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "base/wire.hpp"
#include "net/host_resolver.hpp"
#include "store/control_keys.hpp"

namespace unisono {
namespace {

using torch_protocol::Command;
using torch_protocol::encode_number;
using torch_protocol::encode_string;
using torch_protocol::keys_not_ready;
using torch_protocol::keys_ready;

// The limit on a session's unprocessed input, and on one reply.
constexpr std::size_t max_buffer_bytes = 256 * MiB;

// A dual-stack listener reports an IPv4 peer as an IPv4-mapped IPv6 address.
std::string unmap_address(std::string_view host) {
  constexpr std::string_view mapped_prefix = "::ffff:";
  if (host.starts_with(mapped_prefix) && host.contains('.'))
    host.remove_prefix(mapped_prefix.size());
  return std::string(host);
}

}  // namespace

void TorchStoreService::allow_hosts(std::string_view hosts) {
  is_enabled_ = true;
  for (const std::string_view host : split(hosts, " ")) {
    allows_any_host_ |= host == control_keys::any_host;
    if (auto address = os::parse_address(unmap_address(host)))
      allowed_addresses_.insert(std::move(*address));
  }
}

bool TorchStoreService::is_allowed(const std::string& host) const {
  const std::string peer = unmap_address(host);
  return is_enabled_ &&
         (allows_any_host_ || allowed_addresses_.contains(os::parse_address(peer).value_or("")) ||
          is_local_address(peer));
}

void TorchStoreService::clear_keys() {
  map_ = {};
  rank_count_ = 0;
  has_local_user_rank_ = false;
}

void TorchStoreService::add_session(std::unique_ptr<os::PolledSocket> connection,
                                    std::string_view received) {
  const auto session =
      sessions_.insert(sessions_.end(), {std::move(connection), std::string(received)});
  const auto on_ready = [this, session] {
    if (process_session(*session)) return;
    cancel_wait(*session);
    const bool was_owner = session->is_owner;
    sessions_.erase(session);
    if (was_owner && std::ranges::none_of(sessions_, &Session::is_owner)) map_ = {};
  };
  session->connection->set_ready_callback(on_ready);
  on_ready();
}

// Returns false if the client has disconnected or sent an invalid request. The protocol has no
// error replies. A write has no reply either, so a client may disconnect directly after sending it.
bool TorchStoreService::process_session(Session& session) {
  flush_output(session);
  bool is_connected = true;
  for (os::IoResult count = receive_buffer_.size();
       session.output.empty() && count == receive_buffer_.size();) {
    count = session.connection->get_socket().receive(receive_buffer_);
    is_connected = count.has_value();
    session.input += to_string_view({receive_buffer_.data(), count.value_or(0)});
    if (session.input.size() > max_buffer_bytes) return false;
  }
  std::string_view remaining = session.input;
  try {
    while (session.output.empty()) {
      const auto request = Request::decode(remaining);
      if (!request) break;
      if (request->command == Command::validate)
        session.is_validated = request->number == torch_protocol::magic_number;
      if (!session.is_validated) return false;
      handle_request(session, *request);
    }
  } catch (const Error&) {
    return false;
  }
  session.input.erase(0, session.input.size() - remaining.size());
  if (session.input.empty()) session.input.shrink_to_fit();
  return is_connected;
}

void TorchStoreService::handle_request(Session& session, const Request& request) {
  const std::string_view key = request.keys.empty() ? std::string_view() : request.keys[0];
  const auto query_number = [&](Opcode opcode) {
    return parse_integer(map_.apply({opcode, key}).value_or("")).value_or(0);
  };
  switch (request.command) {
    case Command::validate:
      return;
    case Command::ping:
      return send_reply(session, encode_number(request.number).substr(0, 4));
    case Command::set:
    case Command::multi_set:
    case Command::append:
      for (std::size_t i = 0; i < request.keys.size(); ++i) {
        const Opcode opcode = request.command == Command::append ? Opcode::append : Opcode::set;
        map_.apply({opcode, request.keys[i], request.values[i]});
        wake_waiters(request.keys[i]);
      }
      return;
    case Command::compare_set: {
      const std::string_view expected = request.values[0];
      const auto value = map_.apply({Opcode::compare_set, key, request.values[1], expected});
      send_reply(session, encode_string(value ? std::string_view(*value) : expected));
      return wake_waiters(key);
    }
    case Command::get:
    case Command::multi_get:
      return send_reply(session, read_values(request));
    case Command::add:
      if (key == torch_protocol::owner_key) {
        session.is_owner = true;
        return send_reply(session, encode_number(1));
      }
      if (key == torch_protocol::init_key && !has_local_user_rank_)
        has_local_user_rank_ = session.connection->get_socket().is_peer_local_user();
      return send_reply(session, encode_number(add_to_counter(key, request.number)));
    case Command::check: {
      const bool is_ready =
          std::ranges::all_of(request.keys, [&](auto name) { return contains_key(name); });
      return send_reply(session, {is_ready ? &keys_ready : &keys_not_ready, 1});
    }
    case Command::wait:
      session.awaited_keys = {request.keys.begin(), request.keys.end()};
      return continue_wait(session);
    case Command::cancel_wait:
      cancel_wait(session);
      return send_reply(session, {&keys_not_ready, 1});
    case Command::barrier:
      return enter_barrier(session, key, request.number);
    case Command::count_keys:
      return send_reply(session, encode_number(query_number(Opcode::count)));
    case Command::list_keys:
      return send_reply(session, list_keys());
    case Command::erase:
      return send_reply(session, encode_number(map_.apply({Opcode::erase, key}) ? 1 : 0));
    case Command::queue_push:
      map_.apply({Opcode::queue_push, key, request.values[0]});
      return wake_waiters(key, 1);  // A woken client fails if it then finds the queue empty.
    case Command::queue_pop: {
      std::string reply = encode_number(query_number(Opcode::queue_size));
      if (const auto value = map_.apply({Opcode::queue_pop, key})) reply += encode_string(*value);
      return send_reply(session, reply);
    }
    case Command::queue_size:
      return send_reply(session, encode_number(query_number(Opcode::queue_size)));
  }
}

std::string TorchStoreService::read_values(const Request& request) {
  std::string reply;
  for (const std::string_view key : request.keys) {
    reply += encode_string(map_.apply({Opcode::get, key}).value_or(""));
    if (reply.size() > max_buffer_bytes)
      throw_error(ErrorKind::system, "a TCPStore reply exceeds {} bytes", max_buffer_bytes);
  }
  return reply;
}

std::string TorchStoreService::list_keys() {
  const std::string keys = map_.apply({Opcode::list_keys}).value_or("");
  std::string reply;
  std::int64_t key_count = 0;
  for (wire::Reader reader(keys); !reader.empty(); ++key_count)
    reply += encode_string(reader.read_string());
  return encode_number(key_count) + reply;
}

std::int64_t TorchStoreService::add_to_counter(std::string_view key, std::int64_t amount) {
  if (key == torch_protocol::init_key || key == torch_protocol::rank_count_key) {
    constexpr std::int64_t max_count = INT32_MAX;
    rank_count_ = std::clamp<std::int64_t>(rank_count_ + std::clamp(amount, -max_count, max_count),
                                           0, max_count);
    has_local_user_rank_ &= rank_count_ != 0;
    if (key == torch_protocol::rank_count_key) return rank_count_;
  }
  const auto sum = map_.apply({.opcode = Opcode::add, .key = key, .number = amount});
  wake_waiters(key);
  return parse_integer(sum.value_or("")).value_or(0);
}

bool TorchStoreService::contains_key(std::string_view key) {
  return key == torch_protocol::rank_count_key || map_.apply({Opcode::contains, key}).has_value();
}

void TorchStoreService::continue_wait(Session& session) {
  cancel_wait(session);
  auto& keys = session.awaited_keys;
  while (!keys.empty() && contains_key(keys.back())) keys.pop_back();
  if (keys.empty()) return send_reply(session, {&keys_ready, 1});
  session.wait_entry = {&key_waiters_, key_waiters_.emplace(keys.back(), &session)};
}

void TorchStoreService::enter_barrier(Session& session, std::string_view key,
                                      std::int64_t world_size) {
  cancel_wait(session);
  session.wait_entry = {&barrier_waiters_, barrier_waiters_.emplace(key, &session)};
  if (add_to_counter(key, 1) < world_size) return;
  while (barrier_waiters_.contains(key)) {
    Session& waiter = *barrier_waiters_.find(key)->second;
    cancel_wait(waiter);
    send_reply(waiter, {&keys_ready, 1});
  }
}

// Resumes up to `max_count` waits on `key`, oldest first.
void TorchStoreService::wake_waiters(std::string_view key, std::size_t max_count) {
  if (!contains_key(key)) return;
  for (std::size_t count = 0; count < max_count && key_waiters_.contains(key); ++count)
    continue_wait(*key_waiters_.lower_bound(key)->second);
}

void TorchStoreService::cancel_wait(Session& session) {
  if (const auto entry = std::exchange(session.wait_entry, std::nullopt))
    entry->first->erase(entry->second);
}

void TorchStoreService::send_reply(Session& session, std::string_view reply) {
  session.output += reply;
  flush_output(session);
}

// After a send error the output is discarded, and the next receive reports the disconnection.
void TorchStoreService::flush_output(Session& session) {
  if (!session.output.empty()) {
    const auto count =
        session.connection->get_socket().send(to_bytes(session.output).subspan(session.sent_bytes));
    session.sent_bytes += count.value_or(session.output.size() - session.sent_bytes);
  }
  const bool is_done = session.sent_bytes == session.output.size();
  if (is_done) {
    std::string().swap(session.output);
    session.sent_bytes = 0;
  }
  session.connection->set_interest(is_done ? os::Interest::read : os::Interest::write);
}

}  // namespace unisono
