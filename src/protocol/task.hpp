// The coroutine type that algorithms are written in.
#pragma once

#include <coroutine>
#include <cstddef>
#include <cstring>
#include <exception>
#include <utility>
#include <vector>

namespace unisono {

/// Memory for nested coroutine frames, reused across operations.
class FrameStack {
 public:
  void* push(std::size_t size) {
    if (depth_ == levels_.size()) levels_.emplace_back();
    auto& level = levels_[depth_];
    if (level.size() < prefix_bytes + size) level.resize(prefix_bytes + size);
    ++depth_;
    FrameStack* owner = this;
    std::memcpy(level.data(), static_cast<void*>(&owner), sizeof(void*));
    return level.data() + prefix_bytes;
  }

  static void pop(void* frame) {
    FrameStack* owner = nullptr;
    std::memcpy(static_cast<void*>(&owner), static_cast<std::byte*>(frame) - prefix_bytes,
                sizeof(void*));
    --owner->depth_;
  }

  /// An exception that escaped a coroutine. The coroutine and its callers then stay suspended.
  std::exception_ptr exception;

 private:
  static constexpr std::size_t prefix_bytes = 16;  // Precedes each frame, and holds `this`.

  std::vector<std::vector<std::byte>> levels_;
  std::size_t depth_ = 0;
};

/// Starts when first resumed or awaited. Its function's first parameter must be a FrameStack.
/// Destroying a Task cancels it.
class [[nodiscard]] Task {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  struct promise_type {
    template <class... Rest>
    explicit promise_type(FrameStack& frames, const Rest&... /*rest*/) : stack(frames) {}

    template <class... Rest>
    static void* operator new(std::size_t size, FrameStack& frames, const Rest&... /*rest*/) {
      return frames.push(size);
    }
    static void operator delete(void* frame) { FrameStack::pop(frame); }

    struct ResumeCaller : std::suspend_always {
      // NOLINTNEXTLINE(*-shadowing-base-method): the awaiter protocol finds it by name.
      static std::coroutine_handle<> await_suspend(Handle self) noexcept {
        const promise_type& promise = self.promise();
        return promise.caller && !promise.stack.exception ? promise.caller : std::noop_coroutine();
      }
    };

    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() noexcept { return {}; }
    ResumeCaller final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { stack.exception = std::current_exception(); }

    FrameStack& stack;
    std::coroutine_handle<> caller;
  };

  Task() = default;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Task& operator=(Task&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  void start() const { handle_.resume(); }
  [[nodiscard]] bool is_done() const { return handle_.done(); }

  // A task that never suspends runs as an ordinary function call.
  [[nodiscard]] bool await_ready() const {
    start();
    return is_done() && !handle_.promise().stack.exception;
  }
  void await_suspend(std::coroutine_handle<> caller) const { handle_.promise().caller = caller; }
  void await_resume() const {}

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace unisono
