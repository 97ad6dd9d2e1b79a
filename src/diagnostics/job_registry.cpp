#include "diagnostics/job_registry.hpp"

#include <algorithm>

#include "base/wire.hpp"
#include "os/private_file.hpp"
#include "os/shared_memory.hpp"
#include "os/system.hpp"

namespace unisono {
namespace {

constexpr const char* lock_suffix = ".alive";
constexpr const char* table_suffix = ".ranks";

std::filesystem::path get_registry_directory() { return os::get_temporary_path("running"); }

void remove_entry(const std::string& label, os::SharedFile& lock) {
  std::error_code ignored;
  std::filesystem::remove(get_registry_directory() / (label + table_suffix), ignored);
  lock.remove();
}

std::optional<JobRegistry::Job> decode_job(std::string_view data) {
  wire::Reader reader(data);
  if (reader.read_integer<std::uint16_t>() != wire::version) return std::nullopt;
  JobRegistry::Job job{reader.read_integer<std::uint64_t>(), reader.read_integer<std::int32_t>(),
                       std::string(reader.read_string()), std::string(reader.read_string()),
                       static_cast<Encryption>(reader.read_integer<std::uint8_t>())};
  while (!reader.empty()) {
    auto& rank = job.ranks.emplace_back();
    rank.process_id = reader.read_integer<std::int32_t>();
    rank.host_name = reader.read_string();
    rank.public_key = reader.read_string();
    for (wire::Reader routes(reader.read_string()); !routes.empty();) {
      rank.routes.addresses.push_back(
          {std::string(routes.read_string()), routes.read_integer<std::uint16_t>()});
    }
  }
  return job;
}

}  // namespace

JobRegistry::JobRegistry() {
  try {
    os::create_private_directory(get_registry_directory());
    // remove_stale_entries() may delete the file between its creation and try_lock().
    do {
      label_ = os::generate_random_hex(os::SharedMemory::label_digits);
      lock_ = std::make_unique<os::SharedFile>(get_registry_directory() / (label_ + lock_suffix));
    } while (!lock_->try_lock() || lock_->is_removed());
  } catch (const Error&) {
    label_ = os::generate_random_hex(os::SharedMemory::label_digits);
    lock_.reset();
  }
}

JobRegistry::~JobRegistry() {
  try {
    if (lock_ && !fork_.is_forked()) remove_entry(label_, *lock_);
  } catch (const std::exception&) {
    // The next remove_stale_entries() removes it.
  }
}

void JobRegistry::publish(const Job& job) const {
  wire::Writer writer;
  writer.write_integer(wire::version)
      .write_integer(job.id)
      .write_integer<std::int32_t>(job.key_owner);
  writer.write_string(job.private_key).write_string(job.salt);
  writer.write_integer(std::to_underlying(job.encryption));
  for (const auto& rank : job.ranks) {
    wire::Writer routes;
    for (const auto& address : rank.routes.addresses)
      routes.write_string(address.host).write_integer(address.port);
    writer.write_integer<std::int32_t>(rank.process_id).write_string(rank.host_name);
    writer.write_string(rank.public_key).write_string(routes.take_data());
  }
  try {
    if (lock_)
      os::write_private_file(get_registry_directory() / (label_ + table_suffix), writer.take_data(),
                             os::IfExists::replace);
  } catch (const Error&) {
    // For example, the disk is full. The job runs unregistered.
  }
}

std::vector<std::string> JobRegistry::remove_stale_entries() {
  std::vector<std::string> live_labels;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(get_registry_directory(), error), end;
       !error && entry != end; entry.increment(error)) {
    const std::string label = os::to_utf8(entry->path().stem());
    if (entry->path().extension() != lock_suffix) continue;
    try {
      os::SharedFile lock(entry->path());
      if (!lock.try_lock()) {
        live_labels.push_back(label);
        continue;
      }
      os::SharedMemory::remove(label);
      remove_entry(label, lock);
    } catch (const Error&) {
      // This user cannot open the file.
    }
  }
  return live_labels;
}

std::vector<JobRegistry::Job> JobRegistry::list_running_jobs() {
  std::vector<Job> jobs;
  for (const std::string& label : remove_stale_entries()) {
    const auto data = os::read_private_file(get_registry_directory() / (label + table_suffix));
    auto job = data ? decode_job(*data) : std::nullopt;
    if (job && !std::ranges::contains(jobs, job->id, &Job::id)) jobs.push_back(std::move(*job));
  }
  std::ranges::sort(jobs, {}, &Job::id);
  return jobs;
}

}  // namespace unisono
