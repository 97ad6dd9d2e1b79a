// An all-gather through a store that may contain stale keys of earlier runs.
//
// Rank 0 starts a new generation, collects the payloads and publishes them as one table, so each
// other rank makes a constant number of requests. Such a rank cannot tell whether the generation
// that it reads is current. It registers with a random nonce, accepts only a table that contains
// that nonce, and registers again if the generation changes.
//
// A rank that finds a table without its nonce may belong to the next run, so it waits for the next
// generation, unless the store shows that it is a duplicate or that its own rank 0 has failed.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/time.hpp"
#include "store/bootstrap_deadline.hpp"
#include "unisono/store.hpp"

namespace unisono {

/// Which ranks of PyTorch's own rendezvous rank 0 accepts at its store. They do not authenticate.
/// Once one has arrived, all ranks throw TorchStoreRequiredError.
enum class TorchRanks : std::uint8_t { none, local_user, all };

class BootstrapAllGather {
 public:
  /// `store` and `deadline` must outlive it.
  BootstrapAllGather(Store& store, int rank, int size, BootstrapDeadline& deadline,
                     TorchRanks torch_ranks = TorchRanks::none);

  /// Returns all payloads. If `make_payload` throws an Error on one rank, all ranks throw.
  std::vector<std::string> exchange(const std::function<std::string()>& make_payload);

  /// For a rank 0 that found another rank 0 hosting `store`. Fails any bootstrap in progress there,
  /// and the ranks that wait there for the caller. Returns a description of the conflict.
  static std::string report_duplicate_host(Store& store, BootstrapDeadline& deadline);

  /// Valid after the first exchange().
  [[nodiscard]] const std::string& describe_rank(int rank) const {
    return participants_[rank].description;
  }

 private:
  struct Participant {
    int rank = -1;
    int size = 0;
    std::uint64_t nonce = 0;
    std::string description = {};
    std::string payload = {};

    [[nodiscard]] std::string encode() const;
    static Participant decode(std::string_view data);
  };

  struct ParticipantTable {
    std::string error;  // Empty if the generation succeeded.
    std::vector<Participant> participants;
  };

  void collect_registrations();
  void check_torch_ranks(const std::vector<std::string>& registrations);
  void publish_table(const std::vector<std::string>& registrations, std::string_view error);
  void publish_failure(const std::vector<std::string>& registrations, ErrorKind kind,
                       std::string_view error);
  std::string add_participant(const Participant& participant);
  [[noreturn]] void report_generation_conflict();
  void wait_for_table();
  static ParticipantTable decode_table(std::string_view table);
  void accept_table(const ParticipantTable& table);
  void wait_for_next_generation(const ParticipantTable& table);
  void check_startup_failures(const ParticipantTable& table);
  void check_late_conflict(const ParticipantTable& table);
  bool is_running(const Participant& participant);
  [[nodiscard]] std::string format_rank(int rank) const;
  [[nodiscard]] std::string describe_duplicate(const std::string& first_process,
                                               const Participant& second) const;
  [[nodiscard]] std::string describe_size_mismatch(const Participant& host,
                                                   const Participant& participant) const;
  void register_rank();
  std::string describe_missing_ranks();
  void run_next_round();
  std::optional<std::string> poll_key(std::string_view name, int generation_offset = 0);
  std::string wait_for_key(const std::string& name, int source_rank);
  [[nodiscard]] std::string get_key(std::string_view name, int generation_offset = 0) const;

  Store& store_;
  BootstrapDeadline& deadline_;
  TorchRanks torch_ranks_;
  Participant local_;
  Millis poll_timeout_{0};
  std::int64_t generation_ = -1;
  int round_ = 0;
  std::vector<Participant> participants_;
};

struct BootstrapResult {
  /// The store under a prefix that no earlier run has used.
  std::shared_ptr<KeyValueStore> store;
  std::vector<std::string> payloads;
};

BootstrapResult run_bootstrap_all_gather(const std::shared_ptr<KeyValueStore>& store, int rank,
                                         int size, BootstrapDeadline& deadline,
                                         const std::string& payload,
                                         TorchRanks torch_ranks = TorchRanks::none);

}  // namespace unisono
