// The file's encoding must not change: a rank of another version needs it to reach the handshake,
// which reports the version mismatch.
#include "base/text.hpp"
#include "bootstrap/host_addresses.hpp"
#include "bootstrap/store_discovery.hpp"
#include "os/private_file.hpp"

namespace unisono {

FileDiscovery::FileDiscovery(Settings settings, const LauncherInfo& launcher)
    : settings_(std::move(settings)), is_single_host_(launcher.is_single_host) {
  const auto name = format_text("job-{:016x}", wire::mix(0, launcher.job_id));
  path_ =
      is_single_host_ ? os::get_temporary_path(name) : os::get_home_directory() / ".unisono" / name;
}

ConnectedStore FileDiscovery::start_server(BootstrapDeadline& deadline) const {
  const std::string name = os::to_utf8(path_);
  StoreTarget target{.secret = os::generate_random_hex(64),
                     .identity = static_cast<int>(os::generate_random_number() >> 33),
                     .encryption = settings_.encryption};
  target = host_store(name, target, "", [&] {
    if (const StoreTarget existing = read_target(); !existing.addresses.empty())
      check_no_other_host(existing, os::describe_process() + " cannot replace " + name);
    return open_listener(!is_single_host_, settings_);
  });
  wire::Writer writer;
  writer.write_string(target.secret)
      .write_integer<std::int32_t>(target.identity)
      .write_integer(target.addresses[0].port);
  if (!is_single_host_) {
    for (const auto& entry : settings_.get_advertised_interfaces()) {
      if (!os::is_loopback(entry.host)) writer.write_string(entry.host);
    }
  }
  os::write_private_file(path_, writer.take_data(), os::IfExists::replace);
  is_published_ = true;
  return connect_store([&] { return target; }, deadline, local_client);
}

StoreTarget FileDiscovery::read_target() const {
  StoreTarget target{.encryption = settings_.encryption, .is_guessed = true};
  const auto text = os::read_private_file(path_);
  if (!text) {
    target.awaited = format_text("rank 0 to write {}", os::to_utf8(path_));
    return target;
  }
  wire::Reader reader(*text);
  target.secret = reader.read_string();
  target.identity = reader.read_integer<std::int32_t>();
  const auto port = reader.read_integer<std::uint16_t>();
  bool needs_loopback = reader.empty();
  while (!reader.empty()) {
    const std::string host(reader.read_string());
    const bool is_local = is_local_address(host);
    needs_loopback |= is_local;
    if (!is_local) target.addresses.push_back({host, port});
  }
  if (needs_loopback) target.addresses.push_back({os::loopback, port});
  return target;
}

// A stale file from a crashed run is read again until rank 0 has replaced it.
ConnectedStore FileDiscovery::connect_client(BootstrapDeadline& deadline) const {
  return connect_store([&] { return read_target(); }, deadline);
}

FileDiscovery::~FileDiscovery() {
  std::error_code ignored;
  if (is_published_) std::filesystem::remove(path_, ignored);
}

}  // namespace unisono
