#include "api/admission.hpp"

#include <algorithm>
#include <thread>

#include "base/text.hpp"
#include "bootstrap/host_addresses.hpp"
#include "os/system.hpp"

namespace unisono {
namespace {

using MonitorState = JoinMonitor::State;

// Rank 0 cancels a ticket whose owner has not responded to an invitation within this time.
constexpr Millis invitation_timeout{2000};
// How long to wait on the network while a key in the store is also expected.
constexpr Millis store_poll_interval{2};
constexpr std::string_view assignments_key = "assignments";

std::string get_response_key(int peer) { return format_text("response/{}", peer); }

struct Invitation {
  std::uint64_t attempt_id;
  std::int32_t peer;       // The recipient's identity in the JoinMonitor.
  std::string public_key;  // Rank 0's.
  std::uint16_t port;
  tcp::HostAddresses addresses;

  [[nodiscard]] std::string encode() const {
    wire::Writer writer;
    writer.write_integer(attempt_id)
        .write_integer(peer)
        .write_string(public_key)
        .write_integer(port);
    return writer.write_string(encode_addresses(addresses)).take_data();
  }

  static Invitation decode(std::string_view data) {
    wire::Reader reader(data);
    return {reader.read_integer<std::uint64_t>(), reader.read_integer<std::int32_t>(),
            std::string(reader.read_string()), reader.read_integer<std::uint16_t>(),
            decode_addresses(reader.read_string())};
  }
};

[[noreturn]] void throw_attempt_failed(std::string_view reason) {
  throw Error(ErrorKind::peer_lost, format_text("rank 0 {}", reason), 0);
}

}  // namespace

std::string get_attempt_prefix(std::uint64_t attempt_id) {
  return format_text("unisono/grow/attempt/{:016x}/", attempt_id);
}

Admission::Admission(Store& store, std::uint64_t attempt_id, std::function<void()> check_members)
    : queue_(store),
      attempt_id_(attempt_id),
      check_members_(std::move(check_members)),
      attempt_store_(store, get_attempt_prefix(attempt_id), [] {}) {}

int Admission::admit_processes(int old_size, std::optional<int> expected_count,
                               const Options& options, const Settings& settings) {
  BootstrapDeadline deadline("rank 0", options);
  const auto is_admitted = [&](JoinQueue::Ticket ticket) {
    return std::ranges::contains(admitted_, ticket, &Candidate::ticket);
  };
  while (true) {
    const auto requests = queue_.list_requests(
        expected_count ? static_cast<std::size_t>(*expected_count) - admitted_.size() : SIZE_MAX,
        is_admitted);
    if (!requests.empty()) invite_batch(requests, settings, deadline);
    const auto missing_count = expected_count.value_or(0) - std::ssize(admitted_);
    if (missing_count <= 0) break;
    if (requests.empty()) monitor_.poll_events(tick_interval);
    check_peers();
    deadline.check([&] { return format_text("{} more to join", missing_count); });
  }
  if (admitted_.empty()) return 0;
  wire::Writer assignments;
  assignments.write_integer<std::int32_t>(old_size);
  for (const Candidate& candidate : admitted_) assignments.write_integer(candidate.ticket);
  attempt_store_.set(assignments_key, assignments.take_data());
  return static_cast<int>(admitted_.size());
}

void Admission::invite_batch(const std::map<JoinQueue::Ticket, std::string>& requests,
                             const Settings& settings, BootstrapDeadline& deadline) {
  Invitation invitation{attempt_id_, 0, monitor_.get_public_key(), 0,
                        get_local_addresses(settings)};
  std::vector<Candidate> candidates;
  bool has_remote_peers = false;
  for (const auto& [ticket, request] : requests) {
    wire::Reader reader(request);
    candidates.push_back({ticket, ++last_peer_, std::string(reader.read_string()),
                          decode_addresses(reader.read_string())});
    has_remote_peers |= candidates.back().addresses.identity != invitation.addresses.identity;
  }
  Listener listener = open_listener(has_remote_peers, settings);
  invitation.port = listener.get_port();
  monitor_.start_listening(std::move(listener), 0);
  for (const Candidate& candidate : candidates) {
    invitation.peer = candidate.peer;
    queue_.set_invitation(candidate.ticket, invitation.encode());
  }

  const Instant response_deadline = deadline_after(invitation_timeout);
  // Returns whether `candidate` is now admitted or rejected.
  const auto poll_candidate = [&](Candidate& candidate) {
    if (!candidate.has_responded) {
      const bool is_overdue = Clock::now() >= response_deadline;
      const auto response = attempt_store_.get(get_response_key(candidate.peer), Millis(0));
      if (response) {
        candidate.has_responded = true;
        wire::Reader reader(*response);
        const auto port = reader.read_integer<std::uint16_t>();
        monitor_.pin_key(candidate.peer, std::string(reader.read_string()));
        monitor_.connect_to(candidate.peer,
                            tcp::find_routes(invitation.addresses, candidate.addresses, port));
      } else if (!is_overdue && !queue_.get_request(candidate.ticket).empty()) {
        return false;
      }
    }
    const auto state =
        candidate.has_responded ? monitor_.get_state(candidate.peer) : MonitorState::disconnected;
    if (state == MonitorState::connecting) return false;
    if (state == MonitorState::disconnected) {
      queue_.cancel_ticket(candidate.ticket);
    } else {
      admitted_.push_back(candidate);
    }
    return true;
  };
  while (!candidates.empty()) {
    monitor_.poll_events(store_poll_interval);
    check_peers();
    deadline.check([&] { return "a connection to " + candidates[0].description; });
    for (auto iterator = candidates.begin(); iterator != candidates.end();)
      iterator = poll_candidate(*iterator) ? candidates.erase(iterator) : std::next(iterator);
  }
  monitor_.stop_listening();
  std::ranges::sort(admitted_, {}, &Candidate::ticket);
}

void Admission::check_peers() {
  check_members_();
  monitor_.poll_events(Millis(0));
  for (const Candidate& candidate : admitted_) {
    if (monitor_.get_state(candidate.peer) != MonitorState::disconnected) continue;
    queue_.cancel_ticket(candidate.ticket);
    throw_error(ErrorKind::peer_lost, "grow failed: a joining process ({}) {}",
                candidate.description, monitor_.get_disconnect_reason(candidate.peer));
  }
}

void Admission::wait_until_initialized(const Options& options) {
  BootstrapDeadline deadline("rank 0", options);
  for (const Candidate& candidate : admitted_) {
    while (monitor_.get_state(candidate.peer) != MonitorState::initialized) {
      monitor_.poll_events(tick_interval);
      check_peers();
      deadline.check([&] { return candidate.description + " to initialize"; });
    }
  }
}

JoinRequest::JoinRequest(Store& store, const Settings& settings)
    : store_(store),
      queue_(store),
      addresses_(get_local_addresses(settings)),
      encoded_request_(wire::Writer()
                           .write_string(os::describe_process())
                           .write_string(encode_addresses(addresses_))
                           .take_data()),
      ticket_(queue_.push_request(encoded_request_)) {}

JoinRequest::~JoinRequest() {
  try {
    queue_.cancel_ticket(ticket_);
  } catch (...) {
    // The next grow() cancels it.
  }
}

void JoinRequest::wait_for_invitation(BootstrapDeadline& deadline) {
  while (true) {
    deadline.check([] { return "a group to call grow()"; });
    std::string invitation = queue_.get_invitation(ticket_, tick_interval);
    if (!queue_.is_queued(ticket_)) {
      queue_.cancel_ticket(ticket_);
      ticket_ = queue_.push_request(encoded_request_);
    } else if (invitation == invitation_ && !invitation.empty()) {
      std::this_thread::sleep_for(tick_interval);
    } else if (!invitation.empty()) {
      invitation_ = std::move(invitation);
      return;
    }
  }
}

JoinAttempt::JoinAttempt(JoinRequest& request, const Settings& settings)
    : request_(request),
      attempt_store_(request.store_,
                     get_attempt_prefix(Invitation::decode(request.invitation_).attempt_id),
                     [this] { check_peers(); }) {
  const auto invitation = Invitation::decode(request.invitation_);
  Listener listener =
      open_listener(invitation.addresses.identity != request.addresses_.identity, settings);
  wire::Writer response;
  response.write_integer(listener.get_port()).write_string(monitor_.get_public_key());
  attempt_store_.set(get_response_key(invitation.peer), response.take_data());
  monitor_.pin_key(0, invitation.public_key);
  monitor_.start_listening(std::move(listener), invitation.peer);
  monitor_.connect_to(0,
                      tcp::find_routes(request.addresses_, invitation.addresses, invitation.port));
}

JoinAttempt::Assignment JoinAttempt::wait_for_assignment(BootstrapDeadline& deadline) {
  std::optional<std::string> assignments;
  while (!assignments) {
    check_peers();
    deadline.check([] { return "rank 0 to admit this process"; });
    if (monitor_.get_state(0) == MonitorState::connecting) {
      monitor_.poll_events(tick_interval);
    } else {
      monitor_.stop_listening();
      assignments = attempt_store_.get(assignments_key, tick_interval);
    }
  }
  wire::Reader reader(*assignments);
  const auto old_size = reader.read_integer<std::int32_t>();
  Assignment assignment{-1, old_size, old_size};
  for (; !reader.empty(); ++assignment.new_size) {
    if (reader.read_integer<JoinQueue::Ticket>() == request_.ticket_)
      assignment.rank = assignment.new_size;
  }
  if (assignment.rank < 0) throw_attempt_failed("did not admit this process");
  return assignment;
}

void JoinAttempt::check_peers() {
  monitor_.poll_events(Millis(0));
  if (monitor_.get_state(0) == MonitorState::disconnected)
    throw_attempt_failed(monitor_.get_disconnect_reason(0));
  // This also detects a rank 0 that is stopped, once its group has continued without it.
  if (request_.queue_.get_invitation(request_.ticket_, Millis(0)) != request_.invitation_)
    throw_attempt_failed("sent an invitation that has been cancelled or replaced");
}

}  // namespace unisono
