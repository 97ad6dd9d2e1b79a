#pragma once

#include "store/key_value_map.hpp"

namespace unisono {

/// Prepends `prefix` to the key of each request, and forwards the request to another store.
class PrefixStore : public KeyValueStore {
 protected:
  explicit PrefixStore(std::string prefix) : prefix_(std::move(prefix)) {}

 private:
  virtual StoreReply forward_request(const StoreRequest& request) = 0;

  StoreReply execute(const StoreRequest& request) final {
    const std::string key = prefix_ + std::string(request.key);
    return forward_request({request.opcode, key, request.value, request.expected, request.number});
  }

  std::string prefix_;
};

}  // namespace unisono
