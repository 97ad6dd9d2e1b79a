// Discovery of this process's rank and of the other ranks, under any launcher.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "unisono/export.hpp"
#include "unisono/options.hpp"
#include "unisono/store.hpp"

namespace unisono {

/// Explicit rendezvous parameters. The launcher's environment supplies those that are unset.
struct Whereabouts {
  /// env://, tcp://HOST:PORT or file://PATH, optionally followed by ?rank=R&world_size=N.
  std::string url = "env://";
  std::optional<int> rank = std::nullopt;
  std::optional<int> size = std::nullopt;
  /// A few bytes of metadata, which all ranks receive in Rendezvous::notes.
  std::string note = {};
  /// For a caller that replaces PyTorch's rendezvous. A store at an address then also serves
  /// TCPStore clients, with separate keys, and join() may set Rendezvous::torch_store_url.
  bool replaces_torch_rendezvous = false;
};

struct UNISONO_EXPORT Rendezvous {
  /// Blocks until all ranks have called it. Without a launcher, `size` is 1.
  static Rendezvous join(const Whereabouts& whereabouts = {}, const Options& options = {});

  /// If this process runs store servers, waits up to `timeout` until no other process is connected
  /// to them. The servers stop when the process exits.
  static void linger(std::chrono::milliseconds timeout,
                     const std::function<void()>& check_interrupt = nullptr);

  /// If this process runs a store server on `port`, makes it serve PyTorch's TCPStore clients too,
  /// and returns true.
  static bool serve_torch_clients(std::uint16_t port);

  int rank = 0;
  int size = 1;
  /// The rank and the rank count on this host.
  int local_rank = 0;
  int local_size = 1;
  /// "torchrun", "Slurm" and so on, or "none".
  std::string launcher;
  /// The environment variables that identified the launcher.
  std::string reason;
  /// A description of the store's location, for messages.
  std::string place;
  /// Shared by all ranks. It contains no keys from other runs.
  std::shared_ptr<KeyValueStore> store;
  /// The Whereabouts::note of each rank.
  std::vector<std::string> notes = {};
  /// The tcp:// URL at which PyTorch's rendezvous would have started a TCPStore, if Unisono serves
  /// none there. If `store` is null, another rank uses that TCPStore, and the caller must too.
  std::string torch_store_url = {};
  /// False if `store` is null and that TCPStore may be a stranger's. See Store::is_trusted().
  bool is_torch_store_trusted = true;
};

}  // namespace unisono
