#include "transport/link_factory.hpp"

#include <numeric>

#include "base/wire.hpp"
#include "transport/shm/shm_link.hpp"
#include "transport/tcp/tcp_link.hpp"

namespace unisono {
namespace {

// In order of preference. The last must be able to connect to any peer.
constexpr std::array transport_table{shm::create_link_factory, tcp::create_link_factory};

// A rank's blob is the concatenation of its factories' blobs.
auto split_by_factory(const ConnectionPlan::Blobs& blobs) {
  std::array<ConnectionPlan::Blobs, transport_table.size()> parts;
  for (const std::string& blob : blobs) {
    wire::Reader reader(blob);
    for (auto& part : parts) part.emplace_back(reader.read_string());
  }
  return parts;
}

}  // namespace

std::string ConnectionPlan::create_offer() {
  wire::Writer offer;
  for (const auto create_factory : transport_table)
    offer.write_string(factories.emplace_back(create_factory())->create_offer(*this));
  return offer.take_data();
}

std::string ConnectionPlan::read_offers(const Blobs& offers) {
  wire::Writer reply;
  for (std::size_t index = 0; const Blobs& part : split_by_factory(offers))
    reply.write_string(factories[index++]->read_offers(*this, part));
  return reply.take_data();
}

void ConnectionPlan::read_replies(const Blobs& replies) {
  hosts.resize(peers.size());
  std::iota(hosts.begin(), hosts.end(), 0);
  for (std::size_t index = 0; const Blobs& part : split_by_factory(replies))
    factories[index++]->read_replies(*this, part);
}

}  // namespace unisono
