// A file-backed store: a log of write requests, which each process replays.
#include "store/file_store.hpp"

#include <mutex>

#include "base/poll_until.hpp"
#include "base/text.hpp"
#include "os/file.hpp"
#include "os/fork.hpp"
#include "os/system.hpp"
#include "store/key_value_map.hpp"

namespace unisono {
namespace {

constexpr std::string_view file_header = "Unisono store 1\n";
constexpr Millis lock_timeout{60'000};
// File change notifications do not work across a network, so waits poll.
constexpr Millis file_poll_interval{10};

class FileStore final : public KeyValueStore {
 public:
  FileStore(const std::filesystem::path& path, bool is_transient)
      : path_(os::to_utf8(path)), is_transient_(is_transient) {
    // The last user of a transient file may remove it between the open and the lock.
    while (true) {
      file_.emplace(path);
      const auto lock = lock_file(lock_timeout);
      if (file_->is_removed()) continue;
      apply_request_locked(is_transient ? make_user_count_request(1) : StoreRequest{Opcode::count});
      return;
    }
  }

  ~FileStore() override {
    if (!is_transient_ || fork_guard_.is_forked()) return;
    try {
      const auto lock = lock_file(Millis(100));
      if (apply_request_locked(make_user_count_request(-1)) == "0" && !file_->is_removed())
        file_->remove();
    } catch (const std::exception&) {
      // A stale file is harmless.
    }
  }

 private:
  StoreReply execute(const StoreRequest& request) override {
    if (!request.is_blocking()) return apply_request(request);
    StoreReply reply;
    poll_until(deadline_after(Millis(request.number)), file_poll_interval,
               [&] { return (reply = apply_request(request)).has_value(); });
    return reply;
  }

  static StoreRequest make_user_count_request(int delta) {
    return {.opcode = Opcode::add, .key = "unisono/users", .number = delta};
  }

  std::unique_lock<os::SharedFile> lock_file(Millis timeout) {
    if (!poll_until(deadline_after(timeout), file_poll_interval,
                    [&] { return file_->try_lock(); })) {
      throw_error(ErrorKind::timeout, "another process has kept {} locked for {} s", path_,
                  to_seconds(timeout));
    }
    return {*file_, std::adopt_lock};
  }

  StoreReply apply_request(const StoreRequest& request) {
    const std::lock_guard thread_lock(mutex_);
    const auto file_lock = lock_file(lock_timeout);
    return apply_request_locked(request);
  }

  StoreReply apply_request_locked(const StoreRequest& request) {
    replay_log();
    StoreReply reply = map_.apply(request);
    const bool is_empty_pop = request.opcode == Opcode::queue_pop && !reply;
    if (request.is_write() && !is_empty_pop) append_to_log(request.encode());
    return reply;
  }

  // A killed writer may have left a truncated record, which the next write overwrites.
  void replay_log() {
    const std::string new_records = file_->read_from(log_size_);
    std::string_view remaining = new_records;
    if (log_size_ == 0) {
      if (file_header.starts_with(remaining)) return append_to_log(file_header);
      if (!remaining.starts_with(file_header)) {
        throw_error(ErrorKind::invalid_argument,
                    "{} is not a Unisono store; remove it or choose another path", path_);
      }
      remaining.remove_prefix(file_header.size());
    }
    while (const auto request = StoreRequest::decode(remaining)) map_.apply(*request);
    log_size_ += new_records.size() - remaining.size();
  }

  void append_to_log(std::string_view data) {
    file_->write_from(log_size_, data);
    log_size_ += data.size();
  }

  const std::string path_;
  const bool is_transient_;
  const os::ForkGuard fork_guard_;
  std::mutex mutex_;
  std::optional<os::SharedFile> file_;
  std::uint64_t log_size_ = 0;
  KeyValueMap map_;
};

}  // namespace

std::shared_ptr<KeyValueStore> open_transient_file_store(const std::filesystem::path& path) {
  return std::make_shared<FileStore>(path, /*is_transient=*/true);
}

std::shared_ptr<KeyValueStore> KeyValueStore::in_file(const std::filesystem::path& path) {
  return std::make_shared<FileStore>(path, /*is_transient=*/false);
}

}  // namespace unisono
