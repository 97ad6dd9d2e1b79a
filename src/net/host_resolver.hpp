#pragma once

#include "base/text.hpp"
#include "base/time.hpp"
#include "os/network.hpp"
#include "os/system.hpp"

namespace unisono {

inline bool is_local_address(const std::string& address) {
  return os::is_loopback(address) || address == "0.0.0.0" || address == "::" ||
         std::ranges::any_of(os::list_interfaces(), [&](const os::Interface& entry) {
           return os::is_same_subnet(entry.host, address, 128);
         });
}

/// Resolves a host in the background, and repeatedly, since a DNS record can appear late or change.
class HostResolver {
 public:
  explicit HostResolver(std::string host) : host_(std::move(host)) {
    const std::string name = normalize(host_);
    if (name == "localhost" || name == normalize(os::get_host_name())) host_ = os::loopback;
    if (os::parse_address(host_)) set_addresses({host_});
  }

  /// The latest numeric addresses, after waiting up to `timeout` for a pending lookup.
  const std::vector<std::string>& get_addresses(Millis timeout) {
    if (os::parse_address(host_)) return addresses_;
    if (!lookup_.valid() && Clock::now() >= next_lookup_at_) lookup_ = os::resolve_host(host_);
    if (!lookup_.valid() || lookup_.wait_for(timeout) != std::future_status::ready)
      return addresses_;
    next_lookup_at_ = deadline_after(Millis(addresses_.empty() ? 1000 : 10'000));
    try {
      set_addresses(lookup_.get());
    } catch (const Error& error) {
      error_suffix_ = format_text(" ({})", error.what());
    }
    return addresses_;
  }

  [[nodiscard]] std::string describe_awaited() const {
    return format_text("the name '{}' to resolve{}", host_, error_suffix_);
  }

 private:
  // Loopback goes first, since a local address may be a tunnel's that does not route back.
  void set_addresses(std::vector<std::string> addresses) {
    addresses_ = std::move(addresses);
    if (std::ranges::any_of(addresses_, is_local_address) && !os::is_loopback(addresses_[0]))
      addresses_.insert(addresses_.begin(), os::loopback);
  }

  std::string host_;
  std::string error_suffix_;
  std::vector<std::string> addresses_;
  std::future<std::vector<std::string>> lookup_;
  Instant next_lookup_at_;
};

/// Whether a name or address belongs to this host. False if it does not resolve within `timeout`.
inline bool is_this_host(const std::string& host, Millis timeout) {
  return std::ranges::any_of(HostResolver(host).get_addresses(timeout), is_local_address);
}

}  // namespace unisono
