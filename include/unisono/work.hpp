// The handle of an operation.
#pragma once

#include <chrono>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "unisono/export.hpp"
#include "unisono/types.hpp"

namespace unisono {

class ProgressScheduler;
class Operation;
class Work;

/// Waits for each of `works` in turn, and throws the first error.
UNISONO_EXPORT void wait_all(std::span<const Work> works);
/// Like wait_all(), but returns false after `timeout`.
[[nodiscard]] UNISONO_EXPORT bool wait_all_for(std::span<const Work> works,
                                               std::chrono::milliseconds timeout);
/// Blocks until one of `works` is done, and returns the lowest such index, or throws its error. If
/// their groups do not derive from one group, it may return up to 25 ms late.
UNISONO_EXPORT std::size_t wait_any(std::span<const Work> works);
/// Like wait_any(), but returns no index after `timeout`.
[[nodiscard]] UNISONO_EXPORT std::optional<std::size_t> wait_any_for(
    std::span<const Work> works, std::chrono::milliseconds timeout);

/// A blocking call returns a Work that is already done. Destroying a Work does not cancel its
/// operation. Exception: if stack unwinding destroys the last copy while the operation is pending
/// and has no Staging, the buffers are about to be destroyed too, so the group is aborted.
class UNISONO_EXPORT Work {
 public:
  Work() = default;
  Work(const Work& other);
  Work(Work&& other) noexcept = default;
  Work& operator=(Work other) noexcept {
    scheduler_.swap(other.scheduler_);
    operation_.swap(other.operation_);
    status_ = other.status_;
    return *this;
  }
  ~Work() {
    if (operation_) release();
  }

  /// Does not block. The operation completes even if no thread waits for it.
  [[nodiscard]] bool done() const;
  /// Blocks until done, and throws the operation's Error if it failed.
  void wait() const;
  /// Like wait(), but returns false after `timeout`. The operation continues.
  [[nodiscard]] bool wait_for(std::chrono::milliseconds timeout) const;
  /// The Error of a failed operation. Null while it runs and after success.
  [[nodiscard]] std::exception_ptr error() const;
  /// The sender of a completed receive or probe. Otherwise -1.
  [[nodiscard]] int source() const { return get_status().source; }
  /// The tag of the message of a completed send, receive or probe. Otherwise 0.
  [[nodiscard]] int tag() const { return get_status().tag; }
  /// The size in bytes of that message. Otherwise 0.
  [[nodiscard]] std::size_t message_bytes() const { return get_status().bytes; }
  /// Calls `callback` with error() on completion: on this thread if already done, otherwise on a
  /// worker thread, with no lock held. It may start and wait for operations. It must not throw.
  void then(std::function<void(std::exception_ptr)> callback) const;
  /// Completes a Group::fence(). Has no effect on any other Work.
  void lift() const;

 private:
  friend class GroupState;
  friend UNISONO_EXPORT std::optional<std::size_t> wait_any_for(std::span<const Work> works,
                                                                std::chrono::milliseconds timeout);

  [[nodiscard]] MessageStatus get_status() const;
  void release() noexcept;

  std::shared_ptr<ProgressScheduler> scheduler_;
  std::shared_ptr<Operation> operation_;
  MessageStatus status_;  // Of a blocking call.
};

}  // namespace unisono
