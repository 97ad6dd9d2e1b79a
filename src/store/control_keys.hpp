// Keys through which bootstrap queries and notifies a TCP store's server. On any other store, and
// under a prefix, they are ordinary keys, so each query finds nothing.
#pragma once

#include <string_view>

namespace unisono::control_keys {

/// get: the launcher's identifier of the job that hosts the store, or an empty value.
inline constexpr std::string_view job_id = "unisono/job";
/// set: registers the connection under a process description. The client then keeps the connection
/// open until its process exits.
inline constexpr std::string_view register_process = "unisono/process";
/// get, followed by a process description: exists while a connection is registered under it.
inline constexpr std::string_view live_process_prefix = "unisono/live/";
/// set: the connection will send no more requests, so the host need not wait for it at exit.
inline constexpr std::string_view detach = "unisono/detach";
/// set: the host writes the value to its stderr.
inline constexpr std::string_view warning = "unisono/warning";
/// get: describes the last connection that failed authentication.
inline constexpr std::string_view last_rejection = "unisono/rejection";
/// set: the server also accepts clients of PyTorch's TCPStore from its own host, from the sender's,
/// and from the addresses in the value, which are separated by spaces and may be `any_host`.
inline constexpr std::string_view torch_hosts = "unisono/torch_hosts";
inline constexpr std::string_view any_host = "*";
/// get: exists if a TCPStore client has joined as a rank, which PyTorch's own rendezvous does.
/// The value is `local_user` if one of them is a process of the host's user, on the same host.
inline constexpr std::string_view torch_ranks = "unisono/torch_ranks";
inline constexpr std::string_view local_user = "local";
/// set: removes all keys of TCPStore clients.
inline constexpr std::string_view clear_torch_keys = "unisono/clear_torch_keys";

}  // namespace unisono::control_keys
