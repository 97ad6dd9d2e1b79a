// Detection of PyTorch's own TCPStore server, which a rank 0 without Unisono starts.
#pragma once

#include <span>

#include "os/socket.hpp"
#include "unisono/error.hpp"

namespace unisono {

/// Some rank uses PyTorch's own rendezvous at the store's address, so all ranks must use it.
struct TorchStoreRequiredError : Error {
  static constexpr std::string_view reason =
      "a rank uses PyTorch's TCPStore at this address; set UNISONO_REPLACE=1 on that rank";

  explicit TorchStoreRequiredError(bool is_trusted_store = true);

  /// False if the server is not known to belong to this job or to this user.
  bool is_trusted;
};

class TorchStoreProbe {
 public:
  /// Never blocks. Returns true once a TCPStore server other than Unisono's has replied from one of
  /// `addresses`. The first call only starts a timer: Unisono's server usually answers a dialer
  /// before it expires, and then no probe is sent.
  bool poll(std::span<const os::Address> addresses);
  /// Valid once poll() has returned true. See os::Socket::is_peer_local_user().
  [[nodiscard]] bool is_server_local_user() const { return is_server_local_user_; }

 private:
  struct Attempt {
    os::Socket socket;
    bool has_sent_request = false;
    std::string reply = {};
  };

  /// Closes the attempt's socket once the attempt has ended.
  void advance_attempt(Attempt& attempt);

  std::vector<Attempt> attempts_;
  std::optional<Instant> started_at_;
  bool is_server_local_user_ = false;
};

}  // namespace unisono
