#include "store/store_server.hpp"

#include "base/text.hpp"
#include "base/wire.hpp"
#include "config/settings.hpp"
#include "os/thread.hpp"
#include "store/control_keys.hpp"

namespace unisono {
namespace {

// Logs `message` unless it is in `logged`, which is bounded so that clients cannot flood stderr.
void log_once(std::set<std::string>& logged, const std::string& message) {
  constexpr std::size_t max_message_count = 8;
  if (logged.size() == max_message_count || !logged.insert(message).second) return;
  try {
    // A full pipe must not block the event loop.
    os::start_thread([message] { log_message(message); }).detach();
  } catch (const std::system_error&) {
    // No thread is available, so the message is dropped.
  }
}

os::Address check_listener(const Listener& listener, const std::string& secret) {
  for (const os::Socket& socket : listener.sockets) {
    if (secret.empty() && !os::is_loopback(socket.get_local_address().host))
      throw_error(ErrorKind::invalid_argument,
                  "a store that listens beyond loopback needs a secret");
  }
  return listener.sockets.front().get_local_address();
}

}  // namespace

StoreService::StoreService(Listener listener, const StoreTarget& target, std::string job_id)
    : bound_address_(check_listener(listener, target.secret)),
      job_id_(std::move(job_id)),
      acceptor_(
          poller_, std::move(listener), target.get_credentials(target.identity),
          [this](auto socket, int peer) { add_session(std::move(socket), peer == remote_client); },
          [this](const std::string& host, const std::string& reason) {
            last_rejection_ = format_text("refused a connection from {}: {}", host, reason);
            log_once(logged_rejections_,
                     format_text("the store of {} {}", os::describe_process(), *last_rejection_));
          },
          [this](auto socket, auto received) { add_torch_session(std::move(socket), received); }) {
  thread_ = os::start_thread([this] { run_event_loop(); });
}

StoreService::~StoreService() {
  is_stopping_ = true;
  poller_.wake();
  thread_.join();
}

os::Address StoreService::get_local_address() const { return get_connect_address(bound_address_); }

void StoreService::run_event_loop() {
  while (!is_stopping_) {
    const Instant now = Clock::now();
    acceptor_.process_timers(now);
    while (!waiters_by_deadline_.empty() && waiters_by_deadline_.begin()->first <= now) {
      send_reply(*waiters_by_deadline_.begin()->second, ReplyKind::nothing);
    }
    const Instant next =
        waiters_by_deadline_.empty() ? Instant::max() : waiters_by_deadline_.begin()->first;
    poller_.wait(backoff_.pause() ? Millis(0) : time_until(std::min(next, now + Millis(1000))));
  }
}

void StoreService::add_session(std::unique_ptr<os::PolledSocket> connection, bool is_remote) {
  const auto session = sessions_.insert(sessions_.end(), {std::move(connection), is_remote});
  session->connection->set_ready_callback([this, session] {
    if (!session->output.empty()) return flush_output(*session);
    if (receive_request(*session)) return;
    cancel_wait(*session);
    if (session->is_counted) --remote_client_count_;
    if (session->process) live_processes_.erase(*session->process);
    sessions_.erase(session);
  });
  session->connection->set_interest(os::Interest::read);
}

void StoreService::add_torch_session(std::unique_ptr<os::PolledSocket> connection,
                                     std::string_view received) {
  const std::string host = connection->get_socket().get_peer_address().host;
  if (torch_service_.is_allowed(host))
    return torch_service_.add_session(std::move(connection), received);
  if (!torch_service_.is_enabled()) return;
  log_once(logged_rejections_,
           format_text("the store of {} refused a TCPStore client from {}, which is not a host of "
                       "this job",
                       os::describe_process(), host));
}

// Returns false if the client has disconnected or violated the protocol.
bool StoreService::receive_request(Session& session) {
  // After a full read, the TLS layer may hold more data, which the poller cannot detect.
  for (os::IoResult count = receive_buffer_.size(); count == receive_buffer_.size();) {
    count = session.connection->get_socket().receive(receive_buffer_);
    if (!count || (*count > 0 && session.wait_entries) ||
        session.input.size() > StoreRequest::max_encoded_bytes)
      return false;
    session.input += to_string_view({receive_buffer_.data(), *count});
  }
  std::string_view remaining = session.input;
  try {
    const auto request = StoreRequest::decode(remaining);
    if (!request) return true;
    if (!remaining.empty()) return false;
    handle_request(session, *request);
  } catch (const Error&) {
    return false;
  }
  session.input = std::string();
  return true;
}

// Returns false if `request` is not for one of the control_keys.
bool StoreService::handle_control_request(Session& session, const StoreRequest& request) {
  const std::string_view key = request.key;
  StoreReply reply;
  if (key == control_keys::job_id) {
    reply = job_id_;
  } else if (key == control_keys::last_rejection) {
    reply = last_rejection_;
  } else if (key.starts_with(control_keys::live_process_prefix)) {
    if (live_processes_.contains(key.substr(control_keys::live_process_prefix.size()))) reply = "";
  } else if (key == control_keys::register_process) {
    if (!session.process) session.process = live_processes_.emplace(request.value);
  } else if (key == control_keys::detach) {
    if (std::exchange(session.is_counted, false)) --remote_client_count_;
  } else if (key == control_keys::warning) {
    log_once(logged_warnings_, std::string(request.value));
  } else if (key == control_keys::torch_hosts) {
    const std::string sender = session.connection->get_socket().get_peer_address().host;
    torch_service_.allow_hosts(format_text("{} {}", sender, request.value));
  } else if (key == control_keys::torch_ranks) {
    if (torch_service_.get_rank_count() > 0)
      reply = torch_service_.has_local_user_rank() ? control_keys::local_user : "";
  } else if (key == control_keys::clear_torch_keys) {
    torch_service_.clear_keys();
  } else {
    return false;
  }
  send_reply(session, reply ? ReplyKind::value : ReplyKind::nothing, reply.value_or(""));
  return true;
}

void StoreService::handle_request(Session& session, const StoreRequest& request) {
  if (handle_control_request(session, request)) return;
  // Count a client only after its first request for a key outside "unisono/". A client still in
  // bootstrap may belong to the next run, which needs this port.
  if (session.is_remote && !request.key.starts_with("unisono/") &&
      !std::exchange(session.is_counted, true))
    ++remote_client_count_;
  StoreReply reply;
  try {
    reply = map_.apply(request);
  } catch (const Error& error) {
    return send_reply(session, ReplyKind::error, error.what());
  }
  if (request.is_blocking() && !reply && request.number > 0) {
    session.wait_opcode = request.opcode;
    session.wait_entries = {
        waiters_by_key_.emplace(request.key, &session),
        waiters_by_deadline_.emplace(deadline_after(Millis(request.number)), &session)};
    return;
  }
  send_reply(session, reply ? ReplyKind::value : ReplyKind::nothing, reply.value_or(""));
  if (request.is_write()) wake_waiters(request.key);
}

// Repeats the blocked requests in order of arrival, so each queue element goes to one waiter.
void StoreService::wake_waiters(std::string_view key) {
  for (auto [entry, end] = waiters_by_key_.equal_range(key); entry != end;) {
    Session& waiter = *(entry++)->second;  // send_reply() erases the waiter's entry.
    if (const auto reply = map_.apply({waiter.wait_opcode, key}))
      send_reply(waiter, ReplyKind::value, *reply);
  }
}

void StoreService::send_reply(Session& session, ReplyKind kind, std::string_view text) {
  backoff_.reset();
  cancel_wait(session);
  session.output =
      wire::Writer().write_integer(static_cast<std::uint8_t>(kind)).write_string(text).take_data();
  flush_output(session);
}

void StoreService::flush_output(Session& session) {
  const auto count =
      session.connection->get_socket().send(to_bytes(session.output).subspan(session.sent_bytes));
  session.sent_bytes += count.value_or(0);
  const bool is_done = !count || session.sent_bytes == session.output.size();
  if (is_done) {
    session.output = std::string();
    session.sent_bytes = 0;
  }
  session.connection->set_interest(is_done ? os::Interest::read : os::Interest::write);
}

void StoreService::cancel_wait(Session& session) {
  if (!session.wait_entries) return;
  waiters_by_key_.erase(session.wait_entries->first);
  waiters_by_deadline_.erase(session.wait_entries->second);
  session.wait_entries.reset();
}

StoreServer::StoreServer(const std::string& host, std::uint16_t port, const std::string& secret) {
  if (!os::parse_address(host))
    throw_error(ErrorKind::invalid_argument, "'{}' is not a numeric IP address", host);
  const Settings settings = Settings::from_environment();
  const bool is_wildcard = host == "0.0.0.0" || host == "::";
  service_ = std::make_unique<StoreService>(
      listen_exclusively(is_wildcard ? get_listen_hosts(settings, host) : ListenHosts{host}, port),
      StoreTarget{.secret = secret, .encryption = settings.encryption});
}

StoreServer::~StoreServer() {
  // NOLINTNEXTLINE(bugprone-unused-return-value): its thread and loop are the parent's.
  if (service_->is_forked()) (void)service_.release();
}

std::uint16_t StoreServer::port() const { return service_->get_local_address().port; }

}  // namespace unisono
