// The offer names this rank's segment, and the reply lists the ranks whose segments it has mapped.
// A segment has a name only during these exchanges, so a rank killed earlier leaks no memory.
#include "base/wire.hpp"
#include "os/shared_memory.hpp"
#include "transport/shm/buffer_exporter.hpp"
#include "transport/shm/shm_link.hpp"

namespace unisono::shm {
namespace {

// Each heap costs every other rank of its host a file descriptor.
constexpr std::size_t max_exporting_ranks = 32;

Control& get_control(const os::SharedMemory& segment) {
  return *reinterpret_cast<Control*>(segment.data());
}

// Each rank joins the first host with all of whose ranks it can share memory in both directions.
void assign_hosts(const LinkFactory::Blobs& replies, std::vector<int>& hosts) {
  std::vector<std::vector<int>> mapped(replies.size());
  std::vector<std::vector<int>> members(replies.size());
  for (int rank = 0; rank < std::ssize(replies); ++rank) {
    for (wire::Reader reader(replies[rank]); !reader.empty();)
      mapped[rank].push_back(reader.read_integer<std::int32_t>());
    const auto is_mutual = [&](int peer) {
      return std::ranges::binary_search(mapped[rank], peer) &&
             std::ranges::binary_search(mapped[peer], rank);
    };
    const auto found = std::ranges::find_if(mapped[rank], [&](int host) {
      return !members[host].empty() && members[host].size() < max_local_ranks &&
             std::ranges::all_of(members[host], is_mutual);
    });
    hosts[rank] = found != mapped[rank].end() ? *found : rank;
    members[hosts[rank]].push_back(rank);
  }
}

class ShmLinkFactory final : public LinkFactory {
 public:
  std::string create_offer(const ConnectionPlan& plan) override {
    if (plan.choice == TransportChoice::automatic)
      segment_ = os::SharedMemory::create(Layout(plan.peers.size()).size(), plan.label);
    if (!segment_) return {};
    const std::uint64_t nonce = get_control(*segment_).nonce = os::generate_random_number();
    heap_ = os::SparseMemory::open_companion(segment_->get_name(), os::SparseMemory::Mode::create);
    return wire::Writer().write_string(segment_->get_name()).write_integer(nonce).take_data();
  }

  std::string read_offers(ConnectionPlan& plan, const Blobs& offers) override {
    wire::Writer reply;
    for (int peer = 0; peer < std::ssize(offers) && segment_; ++peer) {
      if (offers[peer].empty() || peer == plan.rank) continue;
      wire::Reader offer(offers[peer]);
      const std::string name(offer.read_string());
      auto segment = os::SharedMemory::open(name, Layout(offers.size()).size());
      if (!segment || get_control(*segment).nonce != offer.read_integer<std::uint64_t>()) continue;
      reply.write_integer<std::int32_t>(peer);
      peers_[peer].segment = std::move(segment);
      if (peers_.size() >= max_exporting_ranks) heap_.reset();
      if (heap_)
        peers_[peer].heap = os::SparseMemory::open_companion(name, os::SparseMemory::Mode::attach);
    }
    return reply.take_data();
  }

  void read_replies(ConnectionPlan& plan, const Blobs& replies) override {
    auto heap_memory = std::move(heap_);
    if (segment_) segment_->unlink();
    if (heap_memory) heap_memory->unlink();
    assign_hosts(replies, plan.hosts);
    const int host = plan.hosts[plan.rank];
    std::erase_if(peers_, [&](const auto& entry) { return plan.hosts[entry.first] != host; });
    if (peers_.empty()) return segment_.reset();

    const auto get_local_index = [&](int rank) {
      return static_cast<std::size_t>(std::ranges::count(std::span(plan.hosts).first(rank), host));
    };
    const Layout layout(replies.size(), peers_.size() + 1);
    local_.emplace(segment_->data(), layout, get_local_index(plan.rank));
    plan.shared_states.push_back(&*local_);
    std::vector<ShmBufferExporter::Peer> importers(replies.size());
    for (auto& [rank, peer] : peers_) {
      peer.link = local_->create_link(peer.segment->data(), get_local_index(rank));
      importers[rank] = {std::move(peer.heap), &get_control(*peer.segment), peer.link.get()};
    }
    if (!heap_memory) return;
    const auto heap = std::make_shared<Heap>(std::move(heap_memory));
    plan.heap = heap;
    plan.exporter =
        std::make_unique<ShmBufferExporter>(heap, get_control(*segment_), std::move(importers));
  }

  bool can_connect(int peer) const override { return peers_.contains(peer); }
  bool sends_frames_on_socket() const override { return false; }
  LinkPointer create_link(int peer) override { return std::move(peers_[peer].link); }
  std::string get_name() const override { return "shm"; }

 private:
  struct Peer {
    std::unique_ptr<os::SharedMemory> segment;
    std::unique_ptr<os::SparseMemory> heap;
    LinkPointer link;
  };

  std::unique_ptr<os::SharedMemory> segment_;
  std::unique_ptr<os::SparseMemory> heap_;
  std::optional<LocalSegment> local_;
  std::map<int, Peer> peers_;
};

}  // namespace

std::unique_ptr<LinkFactory> create_link_factory() { return std::make_unique<ShmLinkFactory>(); }

}  // namespace unisono::shm
