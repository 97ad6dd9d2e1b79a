// The queue of processes that wait in join(), kept in the store.
//
// A process takes a ticket from a counter and publishes a request under it. It keeps both until
// join() returns, so a failed grow() does not change its position. Rank 0 cancels a ticket whose
// owner does not respond; an owner that is still alive then takes another.
#pragma once

#include <map>

#include "base/time.hpp"
#include "unisono/store.hpp"

#include "base/text.hpp"

namespace unisono {

class JoinQueue {
 public:
  using Ticket = std::int64_t;

  explicit JoinQueue(Store& store) : store_(store) {}

  Ticket push_request(std::string_view request) {
    const Ticket ticket = store_.add(last_issued_key, 1);
    store_.set(get_key(ticket, "request"), request);
    return ticket;
  }

  /// Up to `max_count` requests, oldest first, without the tickets for which `is_skipped` is true.
  template <class Predicate>
  std::map<Ticket, std::string> list_requests(std::size_t max_count, Predicate is_skipped) {
    std::map<Ticket, std::string> requests;
    const Ticket first = store_.add(last_expired_key, 0) + 1;
    const Ticket last = store_.add(last_issued_key, 0);
    std::int64_t expired_count = 0;
    for (Ticket ticket = first; ticket <= last && requests.size() < max_count; ++ticket) {
      if (is_skipped(ticket)) continue;
      if (auto request = get_request(ticket); !request.empty()) {
        requests.emplace(ticket, std::move(request));
      } else if (ticket == first + expired_count) {
        ++expired_count;
      }
    }
    if (expired_count != 0) store_.add(last_expired_key, expired_count);
    return requests;
  }

  /// Empty if the ticket was cancelled.
  std::string get_request(Ticket ticket) {
    return store_.get(get_key(ticket, "request"), Millis(0)).value_or("");
  }

  /// A ticket also expires if list_requests() runs between the two writes of push_request().
  bool is_queued(Ticket ticket) {
    return store_.add(last_expired_key, 0) < ticket && !get_request(ticket).empty();
  }

  void cancel_ticket(Ticket ticket) {
    store_.set(get_key(ticket, "request"), "");  // discard_key() may do nothing.
    store_.discard_key(get_key(ticket, "request"));
    store_.discard_key(get_key(ticket, "invitation"));
  }

  void set_invitation(Ticket ticket, std::string_view invitation) {
    store_.set(get_key(ticket, "invitation"), invitation);
  }

  /// The latest one, or empty if there is none after `timeout`.
  std::string get_invitation(Ticket ticket, Millis timeout) {
    return store_.get(get_key(ticket, "invitation"), timeout).value_or("");
  }

 private:
  static constexpr std::string_view last_issued_key = "unisono/grow/issued";
  static constexpr std::string_view last_expired_key = "unisono/grow/expired";

  static std::string get_key(Ticket ticket, std::string_view name) {
    return format_text("unisono/grow/{}/{}", ticket, name);
  }

  Store& store_;
};

}  // namespace unisono
