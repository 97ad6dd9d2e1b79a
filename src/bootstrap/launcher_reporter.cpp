#include "bootstrap/launcher_reporter.hpp"

#include <array>
#include <climits>

#include "base/text.hpp"
#include "base/wire.hpp"
#include "net/dialer.hpp"
#include "store/key_value_map.hpp"
#include "store/store_client.hpp"

namespace unisono {
namespace {

// Returns an empty socket if the launcher's store has exited or does not answer.
os::Socket connect_to_launcher(const Settings& settings) {
  os::Poller poller;
  os::Socket socket;
  const StoreTarget target{.secret = settings.token, .encryption = settings.encryption};
  tcp::Dialer dialer(poller, {{*settings.launcher_store}}, target.get_credentials(remote_client), 0,
                     Clock::now(), [&](auto connection) { socket = connection->release(); });
  const Instant deadline = deadline_after(Millis(2000));
  while (!socket && Clock::now() < deadline &&
         !dialer.have_all_ended(tcp::Dialer::State::refused) &&
         !dialer.has_any_ended(tcp::Dialer::State::rejected)) {
    poller.wait(std::min(tick_interval, time_until(dialer.process_timers(Clock::now()))));
  }
  return socket;
}

// The store drops a connection that sends a request before the reply to its previous one.
bool wait_for_reply(const os::Socket& socket) {
  const Instant deadline = deadline_after(response_timeout);
  std::array<std::byte, 64> reply{};
  while (socket.wait(os::Interest::read, time_until(deadline))) {
    if (const auto count = socket.receive(reply); !count || *count != 0) return count.has_value();
  }
  return false;
}

void write_duration(wire::Writer& writer, Clock::duration duration) {
  writer.write_integer<std::int64_t>(std::chrono::nanoseconds(duration).count());
}

Clock::duration read_duration(wire::Reader& reader) {
  return std::chrono::nanoseconds(reader.read_integer<std::int64_t>());
}

}  // namespace

std::string RankStatistics::encode() const {
  wire::Writer writer;
  writer.write_integer<std::int32_t>(rank).write_integer<std::uint8_t>(uses_shm ? 1 : 0);
  writer.write_integer<std::uint8_t>(uses_tcp ? 1 : 0).write_integer(call_count);
  write_duration(writer, wait_duration);
  write_duration(writer, start_time.time_since_epoch());
  write_duration(writer, end_time.time_since_epoch());
  return writer.take_data();
}

std::vector<RankStatistics> RankStatistics::decode_all(std::string_view data) {
  std::vector<RankStatistics> reports;
  for (wire::Reader reader(data); !reader.empty();) {
    reports.push_back(
        {reader.read_integer<std::int32_t>(), reader.read_integer<std::uint8_t>() != 0,
         reader.read_integer<std::uint8_t>() != 0, reader.read_integer<std::uint64_t>(),
         read_duration(reader), Instant(read_duration(reader)), Instant(read_duration(reader))});
  }
  return reports;
}

std::string LauncherReporter::get_root_cause_key(int rank) {
  return format_text("unisono/root_cause/{}", rank);
}

LauncherReporter LauncherReporter::connect(const Settings& settings) {
  const auto rank =
      settings.launcher_store ? Variables().get_integer("RANK", 0, INT_MAX) : std::nullopt;
  if (!rank) return {};
  const auto socket = std::make_shared<os::Socket>(connect_to_launcher(settings));
  if (!*socket) return {*rank};
  // An idle socket's buffer has space for the request.
  const auto send_request = [socket](const StoreRequest& request) {
    std::ignore = socket->send(to_bytes(request.encode()));
  };
  const auto is_root_cause_sent = std::make_shared<bool>(false);
  const auto report_root_cause = [=](int failed_rank) {
    if (std::exchange(*is_root_cause_sent, true)) return;
    send_request({Opcode::compare_set, get_root_cause_key(*rank), std::to_string(failed_rank)});
  };
  // Without the reply, the launcher could see this process exit before the store has the report.
  const auto report_statistics = [=](const RankStatistics& statistics) {
    if (std::exchange(*is_root_cause_sent, true) && !wait_for_reply(*socket)) return;
    send_request({Opcode::append, RankStatistics::key, statistics.encode()});
    wait_for_reply(*socket);
  };
  return {*rank, report_root_cause, report_statistics};
}

}  // namespace unisono
