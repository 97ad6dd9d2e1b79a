// Store adapters for grow() and join().
#pragma once

#include <optional>
#include <set>

#include "base/time.hpp"
#include "store/prefix_store.hpp"
#include "unisono/error.hpp"

namespace unisono {

/// After an Error from `store`, every request throws that Error. Cleanup after a lost store
/// therefore does not wait for a reconnection.
class FailFastStore final : public Store {
 public:
  explicit FailFastStore(Store& store) : store_(store) {}

  void set(std::string_view key, std::string_view value) override {
    send_request([&] { store_.set(key, value); });
  }
  std::optional<std::string> get(std::string_view key, Millis wait) override {
    return send_request([&] { return store_.get(key, wait); });
  }
  std::int64_t add(std::string_view key, std::int64_t amount) override {
    return send_request([&] { return store_.add(key, amount); });
  }
  void discard_key(std::string_view key) override {
    send_request([&] { store_.discard_key(key); });
  }

 private:
  template <class Request>
  std::invoke_result_t<Request> send_request(Request request) {
    if (error_) throw Error(*error_);
    try {
      return request();
    } catch (const Error& error) {
      error_ = error;
      throw;
    }
  }

  Store& store_;
  std::optional<Error> error_;
};

/// The keys of `store` that start with `prefix`. The destructor discards those that were accessed.
/// Only set(), get() and add() are forwarded, since `store` may be any Store.
class ScopedStore final : public PrefixStore {
 public:
  /// `check_peers` runs after each add(). A peer that fails discards shared counters, and its
  /// failure must be reported instead of a counter that restarted at 0.
  ScopedStore(Store& store, std::string prefix, std::function<void()> check_peers)
      : PrefixStore(std::move(prefix)), store_(store), check_peers_(std::move(check_peers)) {}
  ScopedStore(const ScopedStore&) = delete;
  ScopedStore& operator=(const ScopedStore&) = delete;
  ~ScopedStore() override {
    try {
      for (const std::string& key : keys_) store_.discard_key(key);
    } catch (...) {
      // The prefix is never reused, so remaining keys are harmless.
    }
  }

 private:
  StoreReply forward_request(const StoreRequest& request) override {
    keys_.emplace(request.key);
    if (request.opcode == Opcode::get) return store_.get(request.key, Millis(request.number));
    if (request.opcode == Opcode::set) store_.set(request.key, request.value);
    if (request.opcode != Opcode::add) return std::nullopt;
    const std::int64_t sum = store_.add(request.key, request.number);
    check_peers_();
    return std::to_string(sum);
  }

  Store& store_;
  std::function<void()> check_peers_;
  std::set<std::string> keys_;
};

}  // namespace unisono
