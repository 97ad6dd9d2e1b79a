#include "os/network.hpp"

#include <uv.h>

#include <algorithm>
#include <bit>

#include "base/text.hpp"
#include "os/poller.hpp"
#include "os/socket_calls.hpp"
#include "os/system.hpp"
#include "os/thread.hpp"

namespace unisono::os {
namespace {

bool is_ordered_before(const std::string& a, const std::string& b) {
  return is_ipv6(a) != is_ipv6(b) ? is_ipv6(b) : a < b;
}

std::vector<std::string> resolve_blocking(const std::string& name) {
  Poller poller;
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  uv_getaddrinfo_t request;
  check_status(uv_getaddrinfo(poller.get_loop(), &request, nullptr, name.c_str(), nullptr, &hints),
               format_text("resolve the name '{}'", name));
  std::vector<std::string> hosts;
  for (const addrinfo* entry = request.addrinfo; entry != nullptr; entry = entry->ai_next)
    hosts.push_back(native::format_host(entry->ai_addr));
  uv_freeaddrinfo(request.addrinfo);
  std::ranges::sort(hosts, is_ordered_before);
  hosts.erase(std::unique(hosts.begin(), hosts.end()), hosts.end());
  return hosts;
}

}  // namespace

std::string Address::to_string() const {
  return is_ipv6(host) ? format_text("[{}]:{}", host, port) : format_text("{}:{}", host, port);
}

std::optional<std::string> parse_address(const std::string& host) {
  std::string bytes(is_ipv6(host) ? 16 : 4, '\0');
  if (uv_inet_pton(is_ipv6(host) ? AF_INET6 : AF_INET, host.c_str(), bytes.data()) != 0)
    return std::nullopt;
  return bytes;
}

bool is_same_subnet(const std::string& a, const std::string& b, int prefix_bits) {
  const auto first = parse_address(a);
  const auto second = parse_address(b);
  if (!first || !second || first->size() != second->size()) return false;
  for (std::size_t i = 0; i < first->size() && prefix_bits > 0; ++i, prefix_bits -= 8) {
    const auto difference = static_cast<unsigned char>((*first)[i] ^ (*second)[i]);
    if (std::countl_zero(difference) < std::min(prefix_bits, 8)) return false;
  }
  return true;
}

std::vector<Interface> list_interfaces() {
  uv_interface_address_t* entries = nullptr;
  int count = 0;
  check_status(uv_interface_addresses(&entries, &count), "list the network interfaces");
  std::vector<Interface> interfaces;
  for (const auto& entry : std::span(entries, static_cast<std::size_t>(count))) {
    Interface info{entry.name,
                   native::format_host(reinterpret_cast<const sockaddr*>(&entry.address))};
    const auto mask = is_ipv6(info.host)
                          ? std::as_bytes(std::span(&entry.netmask.netmask6.sin6_addr, 1))
                          : std::as_bytes(std::span(&entry.netmask.netmask4.sin_addr, 1));
    for (const std::byte part : mask)
      info.prefix_bits += std::popcount(std::to_integer<unsigned>(part));
    // WSL assigns the loopback interface an extra address that is the same on every host.
    const bool is_usable =
        entry.is_internal != 0 ? is_loopback(info.host) : !info.host.starts_with("fe80:");
    if (is_usable) interfaces.push_back(std::move(info));
  }
  uv_free_interface_addresses(entries, count);
  std::ranges::sort(interfaces, is_ordered_before, &Interface::host);
  return interfaces;
}

std::future<std::vector<std::string>> resolve_host(const std::string& name) {
  std::packaged_task<std::vector<std::string>()> task([name] { return resolve_blocking(name); });
  auto result = task.get_future();
  start_thread(std::move(task)).detach();
  return result;
}

}  // namespace unisono::os
