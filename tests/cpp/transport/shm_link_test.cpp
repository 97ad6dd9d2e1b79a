// Ranks map a segment at different addresses, which hides their accesses from ThreadSanitizer.
// Here two threads use the same addresses, so that it checks the protocol's memory orderings.
#include "transport/shm/shm_link.hpp"

#include <random>

#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

TEST(SharedMemoryLink, OrdersPayloadsAndTheirReuse) {
  constexpr std::uint32_t frame_count = 20'000;
  const shm::Layout layout(2);
  std::array<std::vector<std::uint64_t>, 2> segments;
  for (auto& segment : segments) segment.resize(layout.size() / 8);
  const auto segment = [&](int rank) {
    return reinterpret_cast<std::byte*>(segments[rank].data());
  };
  const auto get_frame_size = [](std::uint32_t n) {
    return n * 7919 % (n % 50 == 0 ? 200'000 : 500);
  };

  run_threads(2, [&](int rank) {
    shm::LocalSegment local_segment(segment(rank), layout, rank);
    const auto link = local_segment.create_link(segment(1 - rank), 1 - rank);
    std::array<std::byte, max_inline_bytes> inline_payload{};
    for (std::uint32_t sent = 0, received = 0; sent < frame_count || received < frame_count;) {
      const std::uint32_t before = sent + received;
      if (const std::uint32_t size = get_frame_size(sent);
          sent < frame_count && link->is_writable(size)) {
        if (std::byte* payload = size <= max_inline_bytes ? inline_payload.data()
                                                          : local_segment.reserve_slot(size)) {
          std::fill_n(payload, size, static_cast<std::byte>(sent));
          link->send({.sequence = sent++, .size = size}, payload);
        }
      }
      if (const FrameHeader* header = link->peek()) {
        const ConstBytes payload(link->peek_payload(), header->size);
        EXPECT_EQ(header->sequence, received);
        EXPECT_EQ(std::ranges::count(payload, static_cast<std::byte>(received)),
                  get_frame_size(received));
        link->release();
        ++received;
      }
      if (sent + received == before) std::this_thread::yield();
    }
  });
}

// Each rank increments the bytes of a frame in place and sends them back, so a pair slot changes
// owner at every frame. Two frames are in flight, one started by each rank.
TEST(SharedMemoryLink, OrdersTheReuseOfPairSlots) {
  constexpr std::uint32_t frame_count = 2000;
  constexpr std::uint32_t size = 1000;
  const shm::Layout layout(2);
  std::array<std::vector<std::uint64_t>, 2> segments;
  for (auto& segment : segments) segment.resize(layout.size() / 8);
  const auto get_segment = [&](int rank) {
    return reinterpret_cast<std::byte*>(segments[rank].data());
  };

  run_threads(2, [&](int rank) {
    shm::LocalSegment local_segment(get_segment(rank), layout, rank);
    const auto link = local_segment.create_link(get_segment(1 - rank), 1 - rank);
    std::byte* slot = link->get_pair_slot(size);
    std::fill_n(slot, size, std::byte{0});
    for (std::uint32_t sequence = 0; sequence < frame_count; ++sequence) {
      while (!link->is_writable(size)) std::this_thread::yield();
      link->send({.sequence = sequence, .size = size}, slot);
      while (link->peek() == nullptr) std::this_thread::yield();
      slot = link->get_reusable_payload();
      EXPECT_EQ(slot, link->peek_payload());
      EXPECT_EQ(std::count(slot, slot + size, static_cast<std::byte>(sequence)), size);
      std::fill_n(slot, size, static_cast<std::byte>(sequence + 1));
      link->release();
      EXPECT_EQ(link->get_pair_slot(size), slot);
    }
  });
}

TEST(SlotPool, NeverAllocatesMemoryThatHasAReader) {
  constexpr std::size_t begin = 1024;
  constexpr std::size_t size = 64 * KiB;
  shm::SlotPool pool(begin, size);
  std::mt19937 random(3);
  std::vector<std::pair<std::size_t, std::size_t>> held;
  for (int iteration = 0; iteration < 20'000; ++iteration) {
    const std::size_t slot_size = 1 + random() % 9000;
    if (const auto offset = pool.reserve(slot_size)) {
      ASSERT_TRUE(*offset >= begin && *offset + slot_size <= begin + size);
      for (const auto& [from, to] : held) ASSERT_TRUE(*offset >= to || *offset + slot_size <= from);
      if (iteration % 5 == 0) continue;
      pool.add_reader();
      held.emplace_back(*offset, *offset + slot_size);
    } else {
      ASSERT_FALSE(held.empty());
      std::swap(held[random() % held.size()], held.back());
      pool.remove_reader(held.back().first);
      held.pop_back();
    }
  }
  for (const auto& [from, to] : held) pool.remove_reader(from);
  EXPECT_EQ(pool.reserve(size), begin);
}

}  // namespace
}  // namespace unisono::testing
