// Operations that callers submit to the progress engine. A blocking call's is on its stack.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "kernels/copy.hpp"
#include "protocol/input_copy.hpp"
#include "protocol/signature.hpp"
#include "protocol/task.hpp"
#include "unisono/options.hpp"

namespace unisono {

class Communicator;
class Step;

/// Up to this size, transferring the data costs less than waking a thread.
inline constexpr std::size_t max_small_bytes = 64 * KiB;

class Operation {
 public:
  enum class Type : std::uint8_t { collective, fence, vote, message, command, close };

  Operation(Type operation_type, Communicator* owner) : type(operation_type), communicator(owner) {}
  virtual ~Operation() = default;

  /// Valid once a message has completed.
  [[nodiscard]] virtual MessageStatus get_status() const { return {}; }

  /// Measured from the first call, so that the fast path reads no clock.
  Millis get_elapsed(Instant now) {
    if (!waiting_since || now < *waiting_since) waiting_since = now;
    return std::chrono::floor<Millis>(now - *waiting_since);
  }

  const Type type;
  Communicator* const communicator;
  Signature signature;
  Millis timeout{0};
  std::shared_ptr<Staging> staging;
  bool is_small = false;
  bool is_copy_only = false;            // A collective that waits for no network and no device.
  std::shared_ptr<Operation> ahead_of;  // The fence before which to queue it, or null.

  // Accessed only by the thread that drives progress, until `is_done` is set.
  std::uint64_t sequence = 0;
  std::optional<Instant> waiting_since;
  Instant start_time;  // Only when tracing.
  std::exception_ptr error;
  int group_index = -1;  // Set when it completes, if the flight recorder should record it.
  bool is_lifted = false;
  bool has_ended = false;  // Set before `is_done`. After that, `communicator` may dangle.
  Operation* next = nullptr;
  Operation* previous = nullptr;  // Stale for the front of a queue.

  std::atomic<bool> is_done{false};
  /// Whether a thread is waiting for it with no deadline.
  std::atomic<bool> is_awaited{false};
  /// The Work objects that refer to it, and std::uncaught_exceptions() when it started.
  std::atomic<int> handle_count{1};
  int initial_exception_count = 0;
  /// An asynchronous operation owns itself until it is done.
  std::shared_ptr<Operation> self;
  std::vector<std::function<void(std::exception_ptr)>> callbacks;
};

class Collective : public Operation {
 public:
  explicit Collective(Communicator* owner) : Operation(Type::collective, owner) {}

  virtual Task run(Step& step) = 0;

  double factor = 1;
  std::size_t bytes = 0;  // Of the input or the output, whichever is larger.
  /// Streaming if the output is large and the collective does not read it.
  kernels::StoreHint store_hint = kernels::StoreHint::cached;
};

inline std::string describe_tag(int tag) {
  return tag == any_tag ? "any tag" : "tag " + std::to_string(tag);
}

/// A send, a receive or a probe, as signature.kind says.
class Message : public Operation {
 public:
  explicit Message(Communicator* owner) : Operation(Type::message, owner) {}

  [[nodiscard]] MessageStatus get_status() const override {
    return {signature.kind == CallKind::send ? -1 : rank, tag, get_size()};
  }
  [[nodiscard]] std::size_t get_size() const { return data.size() + other_bytes; }

  /// Replaces the parts of a send by one private copy.
  void copy_input() {
    input_copy_.reserve(get_size());
    input_copy_.append(data);
    for (; !later_parts.empty(); later_parts.pop_back()) input_copy_.append(later_parts.back());
    data = input_copy_.get_bytes();
    other_bytes = 0;
  }

  // A matched receive or probe stores the message's values in these two.
  int rank = 0;
  int tag = 0;
  Bytes data;  // A send does not write to it. A matched receive truncates it to the message's size.
  std::vector<Bytes> later_parts;  // Of a send: what follows `data`, last first. None is empty.
  std::size_t other_bytes = 0;     // The part of the message's size that is not in `data`.
  Allocator allocate;              // Of a receive that gets its `data` when it is matched.
  bool timeout_starts_at_wait = false;
  bool allows_shorter_message = false;
  bool is_immediate = false;  // A probe that completes with rank -1 if no message matches.

  std::optional<Instant> timeout_started_at;  // Only if `timeout_starts_at_wait`.
  std::size_t transferred_bytes = 0;
  std::size_t part_offset = 0;    // The offset of `data` in the message.
  std::size_t pending_index = 0;  // Index in TagMatcher's pending messages.

 private:
  InputCopy input_copy_;
};

/// A function to run on the thread that drives progress.
class Command : public Operation {
 public:
  explicit Command(std::function<void()> function)
      : Operation(Type::command, nullptr), action(std::move(function)) {}

  std::function<void()> action;
};

/// An intrusive FIFO queue, which does not allocate.
class OperationQueue {
 public:
  [[nodiscard]] bool empty() const { return front_ == nullptr; }
  [[nodiscard]] Operation& front() const { return *front_; }

  void push(Operation& operation) {
    operation.next = nullptr;
    operation.previous = back_;
    (empty() ? front_ : back_->next) = &operation;
    back_ = &operation;
  }

  /// `other` must be in the queue.
  void insert_before(Operation& other, Operation& operation) {
    (&other == front_ ? front_ : other.previous->next) = &operation;
    operation.next = &other;
    operation.previous = std::exchange(other.previous, &operation);
  }

  [[nodiscard]] bool contains_type(Operation::Type type) const {
    const Operation* operation = front_;
    while (operation != nullptr && operation->type != type) operation = operation->next;
    return operation != nullptr;
  }

  Operation& pop() { return *std::exchange(front_, front_->next); }

 private:
  Operation* front_ = nullptr;
  Operation* back_ = nullptr;
};

}  // namespace unisono
