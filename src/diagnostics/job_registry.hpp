// Lets `unisono status` find a user's jobs. Each rank keeps two private files in the temporary
// directory. One has its private key and the addresses of all ranks. The other is locked while the
// rank is alive, so that a later process can identify and remove the files of a killed rank.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "config/settings.hpp"
#include "net/routes.hpp"
#include "os/file.hpp"
#include "os/fork.hpp"

namespace unisono {

/// Registration is optional, so nothing here throws if the directory is unavailable.
class JobRegistry {
 public:
  struct Job {
    struct Rank {
      int process_id = 0;
      std::string host_name;
      std::string public_key;
      tcp::Routes routes;
    };

    std::uint64_t id = 0;
    // The rank that wrote the entry, and its tcp::KeyRing. They are valid for this job only.
    int key_owner = 0;
    std::string private_key;
    std::string salt;
    Encryption encryption = Encryption::remote;
    std::vector<Rank> ranks = {};
  };

  JobRegistry();
  JobRegistry(const JobRegistry&) = delete;
  JobRegistry& operator=(const JobRegistry&) = delete;
  ~JobRegistry();

  /// Random. Shared memory with this label is removed together with a dead rank's files.
  [[nodiscard]] const std::string& get_label() const { return label_; }
  void publish(const Job& job) const;

  /// Removes the files and shared memory of dead ranks. Returns the labels of live ranks.
  static std::vector<std::string> remove_stale_entries();
  /// Each job that has a rank on this host, once.
  static std::vector<Job> list_running_jobs();

 private:
  std::string label_;
  std::unique_ptr<os::SharedFile> lock_;
  os::ForkGuard fork_;
};

}  // namespace unisono
