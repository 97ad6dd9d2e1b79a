#include "api/grow_coordinator.hpp"

#include "base/text.hpp"
#include "base/wire.hpp"

namespace unisono {
namespace {

constexpr std::int32_t no_error = -1;

std::string encode_status(std::int32_t error_kind, std::int32_t rank, std::string_view payload) {
  constexpr std::size_t max_payload_bytes = 1000;
  wire::Writer writer;
  return writer.write_integer(error_kind)
      .write_integer(rank)
      .write_string(payload.substr(0, max_payload_bytes))
      .take_data();
}

}  // namespace

GrowCoordinator::GrowCoordinator(const Group& parent, Millis timeout)
    : total_timeout_(time_until(
          deadline_after(Millis(4000), deadline_after(timeout, deadline_after(timeout))))),
      next_tag_(parent.rank() == 0 ? plan_tag : result_tag),
      receives_(static_cast<std::size_t>(parent.rank() == 0 ? parent.size() - 1 : 2)),
      group_(parent.subgroup(list_ranks(parent.size()), "unisono/grow")) {
  const bool is_root = group_.rank() == 0;
  for (int index = 0; index < std::ssize(receives_); ++index) {
    Receive& receive = receives_[index];
    receive.work =
        group_.receive(std::as_writable_bytes(std::span(receive.buffer)), is_root ? index + 1 : 0,
                       is_root ? result_tag : index, {.async = true, .timeout = total_timeout_});
  }
}

void GrowCoordinator::send_plan(const Plan& plan) {
  wire::Writer writer;
  writer.write_integer(plan.attempt_id).write_integer<std::int32_t>(plan.admitted_count);
  send_status(encode_status(no_error, -1, writer.take_data()));
}

GrowCoordinator::Plan GrowCoordinator::wait_for_plan() {
  wait_for_receive(receives_[plan_tag], Millis::max());
  wire::Reader reader(read_payload(receives_[plan_tag]));
  return {reader.read_integer<std::uint64_t>(), reader.read_integer<std::int32_t>()};
}

void GrowCoordinator::check_peers() const {
  // Unlike done(), source() does not switch the engine to polling for small receives.
  for (const Receive& receive : receives_) {
    if (receive.work.source() >= 0) (void)read_payload(receive);
  }
  if (const auto error = group_.error())
    throw Error(error->kind(), format_text("grow failed: {}", error->what()), error->rank());
}

void GrowCoordinator::exchange_results(const std::function<void()>& check) {
  const std::string success = encode_status(no_error, -1, {});
  if (group_.rank() != 0) send_status(success);
  for (const Receive& receive : receives_) {
    while (receive.work.source() < 0) {
      check();
      wait_for_receive(receive, tick_interval);
    }
    (void)read_payload(receive);
  }
  if (group_.rank() == 0) send_status(success);
}

void GrowCoordinator::wait_for_receive(const Receive& receive, Millis timeout) const try {
  (void)receive.work.wait_for(timeout);
} catch (const Error&) {
  check_peers();  // Prefers the error that a peer sent.
  throw;
}

void GrowCoordinator::send_error(const Error& error) {
  while (next_tag_ <= result_tag)
    send_status(encode_status(static_cast<std::int32_t>(error.kind()), error.rank(), error.what()));
}

std::string_view GrowCoordinator::read_payload(const Receive& receive) {
  wire::Reader reader({receive.buffer.data(), receive.buffer.size()});
  const auto error_kind = reader.read_integer<std::int32_t>();
  const auto rank = reader.read_integer<std::int32_t>();
  const std::string_view payload = reader.read_string();
  if (error_kind != no_error)
    throw Error(static_cast<ErrorKind>(error_kind), std::string(payload), rank);
  return payload;
}

void GrowCoordinator::send_status(std::string message) {
  message.resize(sizeof(Receive::buffer));
  const int tag = next_tag_++;
  try {
    if (group_.rank() != 0) {
      group_.send(to_bytes(message), 0, tag);
      return;
    }
    for (int rank = 1; rank < group_.size(); ++rank) group_.send(to_bytes(message), rank, tag);
  } catch (const Error&) {
    // `group_` has failed, which check_peers() reports on every rank.
  }
}

}  // namespace unisono
