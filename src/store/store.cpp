// The methods common to all KeyValueStores, the in-memory store and the prefixed view.
#include <condition_variable>
#include <mutex>

#include "base/text.hpp"
#include "base/time.hpp"
#include "base/wire.hpp"
#include "store/prefix_store.hpp"

namespace unisono {
namespace {

class MemoryStore final : public KeyValueStore {
  StoreReply execute(const StoreRequest& request) override {
    std::unique_lock lock(mutex_);
    StoreReply reply = map_.apply(request);
    if (request.is_write()) changed_.notify_all();
    if (request.is_blocking() && !reply) {
      changed_.wait_until(lock, deadline_after(Millis(request.number)),
                          [&] { return (reply = map_.apply(request)).has_value(); });
    }
    return reply;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  KeyValueMap map_;
};

std::int64_t parse_number_reply(const StoreReply& reply) {
  const auto number = parse_integer(reply.value_or(""));
  if (!number) throw_error(ErrorKind::system, "the store's reply is not an integer");
  return *number;
}

StoreRequest make_blocking_request(Opcode opcode, std::string_view key, Millis timeout) {
  return {.opcode = opcode, .key = key, .number = std::max(timeout, Millis(0)).count()};
}

}  // namespace

class KeyValueStore::Prefixed final : public PrefixStore {
 public:
  Prefixed(std::shared_ptr<KeyValueStore> store, std::string prefix)
      : PrefixStore(std::move(prefix)), store_(std::move(store)) {}

  [[nodiscard]] bool is_interruptible() const override { return store_->is_interruptible(); }

 private:
  StoreReply forward_request(const StoreRequest& request) override {
    return store_->check_and_execute(request);
  }

  std::shared_ptr<KeyValueStore> store_;
};

std::shared_ptr<KeyValueStore> KeyValueStore::prefixed(std::shared_ptr<KeyValueStore> store,
                                                       std::string prefix) {
  return std::make_shared<Prefixed>(std::move(store), std::move(prefix));
}

Store::~Store() = default;

std::shared_ptr<KeyValueStore> KeyValueStore::in_memory() {
  return std::make_shared<MemoryStore>();
}

StoreReply KeyValueStore::check_and_execute(const StoreRequest& request) {
  request.check_sizes();
  return execute(request);
}

void KeyValueStore::set(std::string_view key, std::string_view value) {
  check_and_execute({Opcode::set, key, value});
}

StoreReply KeyValueStore::get(std::string_view key, Millis timeout) {
  return check_and_execute(make_blocking_request(Opcode::get, key, timeout));
}

std::int64_t KeyValueStore::add(std::string_view key, std::int64_t amount) {
  return parse_number_reply(
      check_and_execute({.opcode = Opcode::add, .key = key, .number = amount}));
}

void KeyValueStore::append(std::string_view key, std::string_view value) {
  check_and_execute({Opcode::append, key, value});
}

StoreReply KeyValueStore::compare_set(std::string_view key, std::string_view expected,
                                      std::string_view desired) {
  return check_and_execute({Opcode::compare_set, key, desired, expected});
}

bool KeyValueStore::erase(std::string_view key) {
  return check_and_execute({Opcode::erase, key}).has_value();
}

std::int64_t KeyValueStore::key_count() {
  return parse_number_reply(check_and_execute({Opcode::count}));
}

std::vector<std::string> KeyValueStore::list_keys() {
  const std::string reply = check_and_execute({Opcode::list_keys}).value_or("");
  std::vector<std::string> keys;
  for (wire::Reader reader(reply); !reader.empty();) keys.emplace_back(reader.read_string());
  return keys;
}

bool KeyValueStore::wait_for_key(std::string_view key, Millis timeout) {
  return check_and_execute(make_blocking_request(Opcode::contains, key, timeout)).has_value();
}

void KeyValueStore::push_to_queue(std::string_view key, std::string_view value) {
  check_and_execute({Opcode::queue_push, key, value});
}

StoreReply KeyValueStore::pop_from_queue(std::string_view key, Millis timeout) {
  return check_and_execute(make_blocking_request(Opcode::queue_pop, key, timeout));
}

std::int64_t KeyValueStore::get_queue_size(std::string_view key) {
  return parse_number_reply(check_and_execute({Opcode::queue_size, key}));
}

}  // namespace unisono
