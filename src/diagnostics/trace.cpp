#include "diagnostics/trace.hpp"

#include <condition_variable>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>

#include "base/poll_until.hpp"
#include "base/text.hpp"
#include "os/file.hpp"
#include "os/system.hpp"
#include "os/thread.hpp"

namespace unisono {
namespace {

// A rank that is stopped while it holds the file lock must not block other ranks in close(), or
// exhaust their memory.
constexpr Millis trace_lock_timeout{200};
constexpr std::size_t max_buffered_bytes = 64 * MiB;
constexpr std::string_view trace_suffix = "\n]\n";

class TraceFile {
 public:
  TraceFile(const std::filesystem::path& path, int rank) : file_(path), process_id_(rank + 1) {
    add_name_event("process_name", 0, std::format("rank {} ({})", rank, os::describe_process()));
  }

  void write_records(std::span<const OperationRecord> records) {
    try {
      for (const OperationRecord& record : records) {
        if (events_.size() < max_buffered_bytes) add_record(record);
      }
      const auto try_lock = [&] { return file_.try_lock(); };
      if (!events_.empty() && poll_until(deadline_after(trace_lock_timeout), Millis(1), try_lock))
        append_to_file();
    } catch (const std::exception& error) {
      events_.clear();
      if (!std::exchange(has_logged_error_, true))
        log_message(std::format("UNISONO_TRACE: {}", error.what()));
    }
  }

 private:
  void add_name_event(const char* event_name, std::int64_t thread, const std::string& text) {
    nlohmann::json event{{"ph", "M"}, {"name", event_name}, {"pid", process_id_}, {"tid", thread}};
    event["args"]["name"] = text;
    events_ += ",\n" + event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  }

  static std::string format_microseconds(std::chrono::nanoseconds time) {
    return std::format("{}.{:03}", time.count() / 1000, time.count() % 1000);
  }

  // A group's collectives are sequential, and share one track. Messages overlap, so they are
  // asynchronous events. No text in an OperationRecord needs JSON escaping.
  void add_record(const OperationRecord& record) {
    const std::int64_t thread = process_id_ * 10'000 + record.group_index % 10'000;
    if (named_threads_.insert(thread).second)
      add_name_event("thread_name", thread, std::format("group {}", record.group_index));
    const auto add_event = [&](char phase, Instant time, std::string_view fields) {
      std::format_to(
          std::back_inserter(events_),
          ",\n"
          R"({{"ph":"{}","cat":"unisono","name":"{}","pid":{},"tid":{},"ts":{},{},"args":{{"call":"{}","failed":{}}}}})",
          phase, get_call_name(record.signature.kind), process_id_, thread,
          format_microseconds(time.time_since_epoch() + clock_offset_), fields, record.describe(),
          record.has_failed);
    };
    if (record.is_message()) {
      const auto id = std::format(R"("id2":{{"local":"{}"}})", ++message_count_);
      add_event('b', record.start_time, id);
      add_event('e', record.end_time, id);
    } else {
      const auto duration = format_microseconds(record.end_time - record.start_time);
      add_event('X', record.start_time, R"("dur":)" + duration);
    }
  }

  void append_to_file() {
    const std::unique_lock lock(file_, std::adopt_lock);
    const std::uint64_t size = file_.size();
    const bool is_empty = size < trace_suffix.size();
    if (is_empty) events_[0] = '[';
    events_ += trace_suffix;
    file_.write_from(is_empty ? 0 : size - trace_suffix.size(), events_);
    events_.clear();
  }

  os::SharedFile file_;
  std::int64_t process_id_;  // Perfetto reserves 0.
  // Timestamps use the wall clock, which is comparable across hosts.
  const std::chrono::nanoseconds clock_offset_ =
      std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
  std::string events_;
  std::set<std::int64_t> named_threads_;
  std::uint64_t message_count_ = 0;
  bool has_logged_error_ = false;
};

/// Writes on a dedicated thread, so that the driver never waits for the file lock or the disk.
class TraceWriter {
 public:
  TraceWriter(const std::filesystem::path& path, int rank)
      : file_(path, rank),
        thread_(os::start_thread<std::jthread>(
            [this](const std::stop_token& token) { write_queued_records(token); })) {}

  /// If `is_last`, waits until the queued records are written.
  void enqueue_records(std::span<const OperationRecord> records, bool is_last) {
    std::unique_lock lock(mutex_);
    if (queue_.size() * sizeof(OperationRecord) < max_buffered_bytes) queue_.append_range(records);
    condition_.notify_one();
    lock.unlock();
    if (is_last) thread_ = {};
  }

 private:
  void write_queued_records(const std::stop_token& token) {
    for (bool is_last = false; !is_last;) {
      std::unique_lock lock(mutex_);
      // The timeout retries events that could not be written because the file was locked.
      condition_.wait_for(lock, token, std::chrono::seconds(1), [&] { return !queue_.empty(); });
      is_last = token.stop_requested();
      const auto records = std::exchange(queue_, {});
      lock.unlock();
      file_.write_records(records);
    }
  }

  TraceFile file_;
  std::mutex mutex_;
  std::condition_variable_any condition_;
  std::vector<OperationRecord> queue_;
  std::jthread thread_;  // Declared last, so that it is joined first.
};

}  // namespace

FlightRecorder::Sink open_trace(const std::string& directory, std::uint64_t id, int rank) {
  try {
    const auto path = os::to_path(directory);
    std::filesystem::create_directories(path);
    auto writer =
        std::make_shared<TraceWriter>(path / std::format("unisono-{:016x}.json", id), rank);
    return std::bind_front(&TraceWriter::enqueue_records, writer);
  } catch (const std::exception& error) {
    throw_error(ErrorKind::system, "UNISONO_TRACE is '{}', but it is not writable: {}", directory,
                error.what());
  }
}

}  // namespace unisono
