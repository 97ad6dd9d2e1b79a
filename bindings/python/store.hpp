// `unisono.Store` and the rendezvous, and torch's stores as Unisono's.
#pragma once

#include <memory>

#include "interpreter.hpp"
#include "unisono/store.hpp"

namespace unisono::python {

struct PyStore {
  std::shared_ptr<StoreServer> server;  // Set if this process serves the store.
  std::shared_ptr<KeyValueStore> store;
};

/// Adapts a torch.distributed.Store. It polls, because a wait that expires there throws, logs, and
/// cannot be interrupted. The methods acquire the GIL.
class TorchStoreAdapter final : public Store {
 public:
  /// `store` must outlive this object.
  explicit TorchStoreAdapter(nb::handle store) : store_(store) {}

  void set(std::string_view key, std::string_view value) override;
  std::optional<std::string> get(std::string_view key, std::chrono::milliseconds timeout) override;
  std::int64_t add(std::string_view key, std::int64_t amount) override;
  [[nodiscard]] bool is_interruptible() const override { return true; }
  [[nodiscard]] bool is_trusted() const override;

 private:
  std::optional<std::string> try_get(std::string_view key);
  /// The caller holds the GIL.
  bool contains_key(std::string_view key);

  nb::handle store_;
  bool has_check_ = true;
  std::chrono::steady_clock::time_point last_found_at_ = std::chrono::steady_clock::now();
};

void bind_stores(nb::module_& module);

}  // namespace unisono::python
