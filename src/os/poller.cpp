#include "os/poller.hpp"

#include <uv.h>

#include "os/standard_streams.hpp"
#include "os/system.hpp"

namespace unisono::os {

struct Poller::State {
  uv_loop_t loop;
  uv_async_t wakeup;
  uv_timer_t timer;
};

Poller::Poller() : state_(std::make_unique<State>()) {
  reserve_standard_descriptors();
  check_status(uv_loop_init(&state_->loop), "create an event loop");
  check_status(uv_async_init(&state_->loop, &state_->wakeup, [](uv_async_t*) {}),
               "create an event loop");
  uv_timer_init(&state_->loop, &state_->timer);
}

Poller::~Poller() {
  uv_close(reinterpret_cast<uv_handle_t*>(&state_->wakeup), nullptr);
  uv_close(reinterpret_cast<uv_handle_t*>(&state_->timer), nullptr);
  uv_run(&state_->loop, UV_RUN_DEFAULT);
  uv_loop_close(&state_->loop);
}

void Poller::wait(Millis timeout) {
  if (timeout <= Millis(0)) {
    uv_run(&state_->loop, UV_RUN_NOWAIT);
    return;
  }
  // Older libuv runs due timers before it polls. Stopping the loop keeps that poll from blocking.
  uv_update_time(&state_->loop);
  uv_timer_start(
      &state_->timer, [](uv_timer_t* timer) { uv_stop(timer->loop); },
      static_cast<std::uint64_t>(timeout.count()), 0);
  uv_run(&state_->loop, UV_RUN_ONCE);
  uv_timer_stop(&state_->timer);
}

void Poller::wake() { uv_async_send(&state_->wakeup); }

uv_loop_s* Poller::get_loop() { return &state_->loop; }

struct PolledSocket::Handle {
  uv_poll_t poll{};
  int events = 0;
  std::function<void()> callback;
};

PolledSocket::PolledSocket(Poller& poller, Socket socket) : socket_(std::move(socket)) {
  auto handle = std::make_unique<Handle>();
  check_status(uv_poll_init_socket(poller.get_loop(), &handle->poll,
                                   static_cast<uv_os_sock_t>(socket_.get_handle())),
               "poll a socket");
  handle->poll.data = handle.get();
  handle_ = handle.release();
}

PolledSocket::~PolledSocket() {
  uv_close(reinterpret_cast<uv_handle_t*>(&handle_->poll),
           [](uv_handle_t* poll) { delete static_cast<Handle*>(poll->data); });
}

Socket PolledSocket::release() {
  set_interest(Interest::none);
  return std::move(socket_);
}

void PolledSocket::set_ready_callback(std::function<void()> callback) {
  handle_->callback = std::move(callback);
}

void PolledSocket::set_interest(Interest interest) {
  static_assert(std::to_underlying(Interest::read) == UV_READABLE &&
                std::to_underlying(Interest::write) == UV_WRITABLE);
  const int events = std::to_underlying(interest);
  if (events == handle_->events) return;
  handle_->events = events;
  if (events == 0) {
    uv_poll_stop(&handle_->poll);
    return;
  }
  uv_poll_start(&handle_->poll, events, [](uv_poll_t* poll, int status, int /*events*/) {
    auto& handle = *static_cast<Handle*>(poll->data);
    if (status < 0) handle.events = 0;
    const auto callback = handle.callback;  // A copy, since the callback may replace itself.
    if (callback) callback();
  });
}

}  // namespace unisono::os
