#include "bootstrap/bootstrap_all_gather.hpp"

#include <algorithm>
#include <ranges>
#include <set>

#include "base/poll_until.hpp"
#include "base/text.hpp"
#include "base/wire.hpp"
#include "bootstrap/torch_store_probe.hpp"
#include "store/control_keys.hpp"

namespace unisono {
namespace {

constexpr const char* generation_key = "unisono/generation";
constexpr Millis min_poll_timeout{50};
constexpr Millis max_poll_timeout{2000};
// After the first round, a round is slow only if a rank has exited.
constexpr Millis later_round_timeout{60'000};
// How long rank 0 waits after a conflict, so that late ranks also receive the error.
constexpr Millis conflict_linger{1000};
// The same, while fewer ranks have registered than rank 0 expects.
constexpr Millis max_conflict_linger{3000};
constexpr Millis acknowledgement_timeout{1000};

constexpr std::string_view success_marker = "+";
constexpr std::string_view failure_marker = "-";

[[noreturn]] void throw_bootstrap_error(std::string_view reason,
                                        ErrorKind kind = ErrorKind::mismatch, int rank = -1) {
  if (reason == TorchStoreRequiredError::reason) throw TorchStoreRequiredError();
  throw Error(kind, format_text("{}{}", bootstrap_error_prefix, reason), rank);
}

}  // namespace

// Ranks of different versions must be able to decode this, so that they can report the mismatch.
std::string BootstrapAllGather::Participant::encode() const {
  wire::Writer writer;
  writer.write_integer(wire::version).write_string(description);
  writer.write_integer<std::int32_t>(rank).write_integer<std::int32_t>(size);
  return writer.write_integer(nonce).write_string(payload).take_data();
}

BootstrapAllGather::Participant BootstrapAllGather::Participant::decode(std::string_view data) {
  wire::Reader reader(data);
  const auto version = reader.read_integer<std::uint16_t>();
  Participant participant{.description = std::string(reader.read_string())};
  participant.rank = reader.read_integer<std::int32_t>();
  participant.size = reader.read_integer<std::int32_t>();
  participant.nonce = reader.read_integer<std::uint64_t>();
  participant.payload = reader.read_string();
  if (version != wire::version) {
    participant.payload = format_text(
        "{}it speaks version {} of Unisono's protocol, and another process version "
        "{}; install the same release on all",
        failure_marker, version, wire::version);
  }
  return participant;
}

BootstrapAllGather::BootstrapAllGather(Store& store, int rank, int size,
                                       BootstrapDeadline& deadline, TorchRanks torch_ranks)
    : store_(store),
      deadline_(deadline),
      torch_ranks_(torch_ranks),
      local_{rank, size, os::generate_random_number(), os::describe_process()},
      participants_(static_cast<std::size_t>(size)) {}

std::vector<std::string> BootstrapAllGather::exchange(
    const std::function<std::string()>& make_payload) {
  try {
    local_.payload = std::string(success_marker) + make_payload();
  } catch (const Error& error) {
    local_.payload = std::string(failure_marker) + error.what();
  }
  if (round_++ != 0) {
    run_next_round();
  } else if (local_.rank == 0) {
    collect_registrations();
  } else {
    wait_for_table();
  }
  deadline_.restart(later_round_timeout);

  std::vector<std::string> payloads;
  for (const Participant& participant : participants_) {
    if (!participant.payload.starts_with(success_marker)) {
      throw_bootstrap_error(format_text("{} ({}): {}", format_rank(participant.rank),
                                        participant.description, participant.payload.substr(1)),
                            ErrorKind::system, participant.rank);
    }
    payloads.push_back(participant.payload.substr(1));
  }
  return payloads;
}

void BootstrapAllGather::collect_registrations() {
  generation_ = store_.add(generation_key, 1);
  store_.set(get_key("host"), local_.description);
  participants_[0] = local_;
  std::vector<std::string> registrations{local_.encode()};
  std::string conflict;
  Instant conflict_time;
  // Without a conflict, `size` registrations are one of each rank.
  while (true) {
    const bool is_complete = std::ssize(registrations) >= local_.size;
    const Instant linger_deadline =
        conflict_time + (is_complete ? conflict_linger : max_conflict_linger);
    if (conflict.empty() ? is_complete : Clock::now() >= linger_deadline) break;
    if (!conflict.empty() || torch_ranks_ != TorchRanks::none) poll_timeout_ = Millis(0);
    if (auto registration = poll_key(format_text("guest/{}", registrations.size()))) {
      if (conflict.empty()) {
        conflict = add_participant(Participant::decode(*registration));
        conflict_time = Clock::now();
      }
      registrations.push_back(std::move(*registration));
    } else if (conflict.empty()) {
      if (store_.add(generation_key, 0) != generation_) report_generation_conflict();
      check_torch_ranks(registrations);
      try {
        deadline_.check([&] { return describe_missing_ranks(); });
      } catch (const Error& error) {
        std::string_view message = error.what();
        if (message.starts_with(bootstrap_error_prefix))
          message.remove_prefix(bootstrap_error_prefix.size());
        publish_failure(registrations, error.kind(), message);
        throw;
      } catch (...) {
        publish_failure(registrations, ErrorKind::aborted,
                        format_text("{} ({}) was interrupted", format_rank(0), local_.description));
        throw;
      }
    }
  }
  if (conflict.empty()) return publish_table(registrations, "");
  publish_failure(registrations, ErrorKind::mismatch, conflict);
  throw_bootstrap_error(conflict);
}

void BootstrapAllGather::check_torch_ranks(const std::vector<std::string>& registrations) {
  if (torch_ranks_ == TorchRanks::none) return;
  const auto origin = store_.get(control_keys::torch_ranks, Millis(0));
  if (!origin || (torch_ranks_ == TorchRanks::local_user && origin != control_keys::local_user))
    return;
  publish_failure(registrations, ErrorKind::mismatch, TorchStoreRequiredError::reason);
  throw TorchStoreRequiredError();
}

void BootstrapAllGather::publish_table(const std::vector<std::string>& registrations,
                                       std::string_view error) {
  wire::Writer table;
  table.write_string(error);
  for (const auto& registration : registrations) table.write_string(registration);
  store_.set(get_key("table"), table.take_data());
}

// Waits until the other ranks have read `error`, since the store may end with this process.
void BootstrapAllGather::publish_failure(const std::vector<std::string>& registrations,
                                         ErrorKind kind, std::string_view error) {
  const auto reader_count = std::ranges::count_if(
      registrations, [](const std::string& data) { return Participant::decode(data).rank != 0; });
  try {
    store_.add(get_key("error_kind"), static_cast<std::int64_t>(kind) + 1);
    publish_table(registrations, error);
    poll_until(deadline_after(acknowledgement_timeout), tick_interval,
               [&] { return store_.add(get_key("acknowledgements"), 0) >= reader_count; });
  } catch (const Error&) {
    // The caller throws the original error.
  }
}

// Returns a description of the conflict that `participant` causes, or "" if there is none.
std::string BootstrapAllGather::add_participant(const Participant& participant) {
  const int rank = participant.rank;
  if (rank != 0 && (participant.size != local_.size || rank < 0 || rank >= local_.size))
    return describe_size_mismatch(local_, participant);
  Participant& entry = participants_[rank];
  if (entry.rank >= 0) return describe_duplicate(entry.description, participant);
  entry = participant;
  return {};
}

// Registering as rank 0 in the newer generation makes the other rank 0 detect the conflict too.
void BootstrapAllGather::report_generation_conflict() {
  ++generation_;
  register_rank();
  const auto other_host = store_.get(get_key("host"), conflict_linger);
  throw_bootstrap_error(describe_duplicate(other_host.value_or("another"), local_));
}

std::string BootstrapAllGather::report_duplicate_host(Store& store, BootstrapDeadline& deadline) {
  BootstrapAllGather all_gather(store, 0, 1, deadline);
  all_gather.generation_ = std::max<std::int64_t>(store.add(generation_key, 0), 1);
  const auto host = store.get(all_gather.get_key("host"), conflict_linger);
  std::string conflict = all_gather.describe_duplicate(host.value_or("another"), all_gather.local_);
  if (!host) return conflict;
  store.set(all_gather.get_key("duplicate_host"), conflict);
  store.add(all_gather.get_key("duplicate_host_count"), 1);
  store.set(all_gather.get_key("host", 1), "");  // Wakes the ranks in wait_for_next_generation().
  store.set(control_keys::warning, conflict + "; the second was refused");
  all_gather.register_rank();
  return conflict;
}

void BootstrapAllGather::wait_for_table() {
  std::optional<ParticipantTable> stale_table;
  while (true) {
    if (const auto current = store_.add(generation_key, 0); current != generation_) {
      generation_ = current;
      stale_table.reset();
      deadline_.is_participating = false;
      register_rank();
    }
    if (stale_table) {
      wait_for_next_generation(*stale_table);
    } else if (generation_ == 0) {
      deadline_.is_participating = true;
      poll_key("host", 1);
    } else if (const auto data = deadline_.is_participating
                                     ? poll_key("table")
                                     : store_.get(get_key("table"), Millis(0))) {
      ParticipantTable table = decode_table(*data);
      deadline_.is_participating =
          std::ranges::contains(table.participants, local_.nonce, &Participant::nonce);
      if (deadline_.is_participating) return accept_table(table);
      // A member of the last group is initializing again, perhaps with another rank.
      if (std::ranges::contains(table.participants, local_.description, &Participant::description))
        table = {};
      check_startup_failures(table);
      check_late_conflict(table);
      stale_table = std::move(table);
    } else {
      deadline_.is_participating = true;
    }
    deadline_.check([&]() -> std::string {
      if (!stale_table) return describe_missing_ranks();
      return format_text(
          "{} to arrive. A group was initialized on this store before this process started; if "
          "that was this job, then two processes claim {}",
          format_rank(0), format_rank(local_.rank));
    });
  }
}

void BootstrapAllGather::wait_for_next_generation(const ParticipantTable& table) {
  const auto next_host = poll_key("host", 1);
  check_startup_failures(table);
  // After a duplicate host has set the key, poll_key() no longer blocks.
  if (next_host && next_host->empty()) std::this_thread::sleep_for(min_poll_timeout);
}

// Throws if this rank's own rank 0 has failed at this store. Each failure applies to one process
// of each rank, so that the next run's ranks are not affected.
void BootstrapAllGather::check_startup_failures(const ParticipantTable& table) {
  if (table.participants.empty()) return;
  const bool was_expected =
      !table.error.empty() &&
      !std::ranges::contains(table.participants, local_.rank, &Participant::rank) &&
      is_running(table.participants[0]);
  const auto failure_count =
      std::max<std::int64_t>(store_.add(get_key("duplicate_host_count"), 0), was_expected ? 1 : 0);
  const std::string counter_key = get_key(format_text("failures_reported/{}", local_.rank));
  if (failure_count == 0 || store_.add(counter_key, 0) >= failure_count) return;
  deadline_.is_participating = true;
  store_.add(counter_key, 1);
  if (was_expected) throw_bootstrap_error(table.error);
  const auto conflict = store_.get(get_key("duplicate_host"), Millis(0));
  throw_bootstrap_error(conflict.value_or("") + "; is another job using that port?");
}

// A rank of the next run starts after its predecessor has exited. Throws if there is no such exit.
void BootstrapAllGather::check_late_conflict(const ParticipantTable& table) {
  if (table.participants.empty() || !table.error.empty()) return;
  const auto holder = std::ranges::find(table.participants, local_.rank, &Participant::rank);
  const bool has_holder = holder != table.participants.end();
  const auto has_exited = [&](const Participant& participant) { return !is_running(participant); };
  if (has_holder ? has_exited(*holder) : std::ranges::any_of(table.participants, has_exited))
    return;
  const std::string conflict = has_holder ? describe_duplicate(holder->description, local_)
                                          : describe_size_mismatch(table.participants[0], local_);
  deadline_.is_participating = true;
  store_.set(control_keys::warning, conflict + "; the second was refused");
  throw_bootstrap_error(
      conflict +
      ". The first is in a group that has already formed; is another job using that port?");
}

// Also false if the store does not track processes.
bool BootstrapAllGather::is_running(const Participant& participant) {
  const std::string key = std::string(control_keys::live_process_prefix) + participant.description;
  return store_.get(key, Millis(0)).has_value();
}

std::string BootstrapAllGather::format_rank(int rank) const {
  return format_text("{} {}", deadline_.participant_noun, rank);
}

std::string BootstrapAllGather::describe_duplicate(const std::string& first_process,
                                                   const Participant& second) const {
  return format_text("two processes claim {}: {} and {}", format_rank(second.rank), first_process,
                     second.description);
}

std::string BootstrapAllGather::describe_size_mismatch(const Participant& host,
                                                       const Participant& participant) const {
  const std::string prefix = format_text("{} ({}) expects {} {}s, but {} ({})", format_rank(0),
                                         host.description, host.size, deadline_.participant_noun,
                                         format_rank(participant.rank), participant.description);
  return participant.size == host.size ? prefix + " is out of range"
                                       : format_text("{} expects {}", prefix, participant.size);
}

void BootstrapAllGather::register_rank() {
  store_.set(get_key(format_text("guest/{}", store_.add(get_key("guests"), 1))), local_.encode());
}

BootstrapAllGather::ParticipantTable BootstrapAllGather::decode_table(std::string_view table) {
  wire::Reader reader(table);
  ParticipantTable result{std::string(reader.read_string()), {}};
  while (!reader.empty()) result.participants.push_back(Participant::decode(reader.read_string()));
  return result;
}

void BootstrapAllGather::accept_table(const ParticipantTable& table) {
  if (table.error.empty()) {
    for (const Participant& participant : table.participants)
      participants_.at(static_cast<std::size_t>(participant.rank)) = participant;
    return;
  }
  ErrorKind kind = ErrorKind::mismatch;
  try {
    if (const auto code = store_.add(get_key("error_kind"), 0))
      kind = static_cast<ErrorKind>(code - 1);
    store_.add(get_key("acknowledgements"), 1);
  } catch (const Error&) {
    // Rank 0 may exit before the store replies.
  }
  throw_bootstrap_error(table.error, kind);
}

std::string BootstrapAllGather::describe_missing_ranks() {
  auto missing_ranks = std::ranges::to<std::set>(std::views::iota(1, local_.size));
  for (int i = 1;
       const auto registration = store_.get(get_key(format_text("guest/{}", i)), Millis(0)); ++i) {
    missing_ranks.erase(Participant::decode(*registration).rank);
  }
  // If all other ranks have registered, this generation's rank 0 is from a run that crashed.
  if (local_.rank != 0 && (generation_ == 0 || missing_ranks.empty())) missing_ranks.insert(0);
  auto rejection = store_.get(control_keys::last_rejection, Millis(0));
  if (!rejection && store_.get(control_keys::torch_ranks, Millis(0))) {
    rejection =
        "has a TCPStore client, which cannot authenticate; set UNISONO_REPLACE=1 on all ranks. "
        "Such a client can join as a rank only through a tcp:// URL without UNISONO_TOKEN, and "
        "from another host or user only if UNISONO_ENCRYPT is 0";
  }
  return format_text(
      "{} of {} to arrive{}",
      format_ranks(std::ranges::to<std::vector>(missing_ranks), deadline_.participant_noun),
      local_.size, rejection ? ". The store " + *rejection : "");
}

void BootstrapAllGather::run_next_round() {
  const std::string round = format_text("round{}/", round_);
  if (local_.rank != 0) {
    store_.set(get_key(round + std::to_string(local_.rank)), local_.payload);
    const std::string table = wait_for_key(round + "table", 0);
    wire::Reader reader(table);
    for (Participant& participant : participants_) participant.payload = reader.read_string();
    return;
  }
  wire::Writer table;
  for (int rank = 0; rank < local_.size; ++rank) {
    std::string& payload = participants_[rank].payload;
    payload = rank == 0 ? local_.payload : wait_for_key(round + std::to_string(rank), rank);
    table.write_string(payload);
  }
  store_.set(get_key(round + "table"), table.take_data());
}

std::string BootstrapAllGather::wait_for_key(const std::string& name, int source_rank) {
  while (true) {
    if (auto value = poll_key(name)) return std::move(*value);
    deadline_.check([&] {
      const auto other = format_text(" or a {} that it waits for", deadline_.participant_noun);
      return format_text("{} ({}){}, which registered and then stopped responding",
                         format_rank(source_rank), describe_rank(source_rank),
                         source_rank == 0 ? other : "");
    });
  }
}

// The timeout grows while the key is missing, so that a long wait needs few requests.
std::optional<std::string> BootstrapAllGather::poll_key(std::string_view name,
                                                        int generation_offset) {
  const bool may_block = store_.is_interruptible() || !deadline_.get_options().check_interrupt;
  poll_timeout_ = std::clamp(4 * poll_timeout_, min_poll_timeout,
                             may_block ? max_poll_timeout : min_poll_timeout);
  const Millis timeout = std::min(poll_timeout_, deadline_.get_time_to_next_check());
  auto value = store_.get(get_key(name, generation_offset), timeout);
  if (value) poll_timeout_ = Millis(0);
  return value;
}

BootstrapResult run_bootstrap_all_gather(const std::shared_ptr<KeyValueStore>& store, int rank,
                                         int size, BootstrapDeadline& deadline,
                                         const std::string& payload, TorchRanks torch_ranks) {
  constexpr std::size_t prefix_digits = 16;
  store->set(control_keys::register_process, os::describe_process());
  auto payloads = BootstrapAllGather(*store, rank, size, deadline, torch_ranks).exchange([&] {
    return os::generate_random_hex(prefix_digits) + payload;
  });
  auto run_store = KeyValueStore::prefixed(store, payloads[0].substr(0, prefix_digits) + "/");
  for (auto& entry : payloads) entry.erase(0, prefix_digits);
  // A server lingers only for clients that have used `run_store`, so rank 0 waits for all of them.
  if (run_store->add("unisono/gathered", 1) == size) run_store->set("unisono/all", "");
  while (rank == 0 && !run_store->get("unisono/all", min_poll_timeout)) {
    deadline.check([&] { return "a " + deadline.participant_noun + " that stopped responding"; });
  }
  if (rank == 0) {
    for (const char* key : {"unisono/gathered", "unisono/all"}) run_store->erase(key);
  }
  return {std::move(run_store), std::move(payloads)};
}

std::string BootstrapAllGather::get_key(std::string_view name, int generation_offset) const {
  return format_text("unisono/{}/{}", generation_ + generation_offset, name);
}

}  // namespace unisono
