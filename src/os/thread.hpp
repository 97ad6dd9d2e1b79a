// Starts threads. Use these functions instead of std::async and the thread classes' constructors.
//
// In MinGW GCC's win32 thread model, __gthr_win32_create() resumes the new thread and then reads
// its handle from a heap block that the thread frees when it exits. If the thread exits first,
// join() or detach() gets an arbitrary handle, and throws or acts on an unrelated object. So the
// new thread waits here until its creator has the handle.
#pragma once

#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <type_traits>

namespace unisono::os {

/// Returns `launch(wrapper)`. `wrapper` calls `function`, but not before `launch` has returned.
template <class Launch, class Function>
auto launch_synchronized(Launch launch, Function function) {
  const auto mutex = std::make_shared<std::mutex>();
  const std::lock_guard lock(*mutex);
  return launch([mutex, body = std::move(function)]<class... Args>(
                    const Args&... args) mutable -> std::invoke_result_t<Function&, Args...> {
    mutex->lock();
    mutex->unlock();
    return body(args...);
  });
}

/// `Thread` is std::thread or std::jthread.
template <class Thread = std::thread, class Function>
Thread start_thread(Function function) {
  return launch_synchronized([](auto wrapper) { return Thread(std::move(wrapper)); },
                             std::move(function));
}

/// Like std::async(std::launch::async, function).
template <class Function>
std::future<std::invoke_result_t<Function&>> start_async(Function function) {
  return launch_synchronized(
      [](auto wrapper) { return std::async(std::launch::async, std::move(wrapper)); },
      std::move(function));
}

}  // namespace unisono::os
