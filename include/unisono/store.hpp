// Key-value stores for the rendezvous. An initialized group no longer needs its store.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "unisono/export.hpp"

namespace unisono {

/// The interface that group initialization needs. Implement it to rendezvous through any service.
class UNISONO_EXPORT Store {
 public:
  virtual ~Store();

  virtual void set(std::string_view key, std::string_view value) = 0;
  /// Returns the value as soon as `key` exists, or nullopt after `timeout`.
  virtual std::optional<std::string> get(std::string_view key,
                                         std::chrono::milliseconds timeout) = 0;
  /// Adds `amount` to a decimal counter that starts at 0, and returns the new value.
  virtual std::int64_t add(std::string_view key, std::int64_t amount) = 0;
  /// Whether Ctrl-C interrupts get(). If not, a long wait is split into many short calls.
  [[nodiscard]] virtual bool is_interruptible() const { return false; }
  /// Whether only the job can write to the store. If not, the ranks must also have the same
  /// UNISONO_TOKEN or ~/.unisono/secret, which keeps other writers from joining the group.
  [[nodiscard]] virtual bool is_trusted() const { return true; }
  /// Called for a key that is no longer needed, and may not exist. Override it to free the key.
  virtual void discard_key(std::string_view /*key*/) {}
};

struct StoreRequest;

/// The built-in stores. All are thread-safe.
class UNISONO_EXPORT KeyValueStore : public Store {
 public:
  static constexpr std::size_t max_key_bytes = 4096;
  static constexpr std::size_t max_value_bytes = std::size_t{64} << 20;

  /// For ranks that are threads of one process.
  static std::shared_ptr<KeyValueStore> in_memory();
  /// For ranks that share the file at `path`. If missing, it is created with owner-only access.
  static std::shared_ptr<KeyValueStore> in_file(const std::filesystem::path& path);
  /// A client of the StoreServer at `host` and `port`. Retries the connection until `timeout`.
  static std::shared_ptr<KeyValueStore> connect(
      const std::string& host, std::uint16_t port, const std::string& secret,
      std::chrono::milliseconds timeout, const std::function<void()>& check_interrupt = nullptr);
  /// A view of `store` that prepends `prefix` to every key.
  static std::shared_ptr<KeyValueStore> prefixed(std::shared_ptr<KeyValueStore> store,
                                                 std::string prefix);

  void set(std::string_view key, std::string_view value) final;
  std::optional<std::string> get(std::string_view key, std::chrono::milliseconds timeout) final;
  std::int64_t add(std::string_view key, std::int64_t amount) final;
  void discard_key(std::string_view key) final { erase(key); }

  void append(std::string_view key, std::string_view value);
  /// Sets `key` to `desired` if its value is `expected`, or if it is missing and `expected` is
  /// empty. Returns the resulting value.
  std::optional<std::string> compare_set(std::string_view key, std::string_view expected,
                                         std::string_view desired);
  /// Returns whether the key existed.
  bool erase(std::string_view key);
  std::int64_t key_count();
  /// The keys that have a value, in lexicographic order.
  std::vector<std::string> list_keys();
  /// Returns true as soon as `key` has a value or a non-empty queue, or false after `timeout`.
  bool wait_for_key(std::string_view key, std::chrono::milliseconds timeout);

  /// Each key also names a FIFO queue, which is independent of the key's value.
  void push_to_queue(std::string_view key, std::string_view value);
  /// Removes the oldest element as soon as there is one. Returns nullopt after `timeout`.
  std::optional<std::string> pop_from_queue(std::string_view key,
                                            std::chrono::milliseconds timeout);
  std::int64_t get_queue_size(std::string_view key);

 private:
  class Prefixed;

  std::optional<std::string> check_and_execute(const StoreRequest& request);
  virtual std::optional<std::string> execute(const StoreRequest& request) = 0;
};

class StoreService;

/// Serves a store over TCP, on a dedicated thread, to clients that authenticate with `secret`.
class UNISONO_EXPORT StoreServer {
 public:
  /// `host` is a numeric address of this machine. If `port` is 0, a free port is chosen. `secret`
  /// must not be empty unless `host` is a loopback address. UNISONO_INTERFACE limits a wildcard.
  StoreServer(const std::string& host, std::uint16_t port, const std::string& secret);
  StoreServer(const StoreServer&) = delete;
  StoreServer& operator=(const StoreServer&) = delete;
  ~StoreServer();

  [[nodiscard]] std::uint16_t port() const;

 private:
  std::unique_ptr<StoreService> service_;
};

}  // namespace unisono
