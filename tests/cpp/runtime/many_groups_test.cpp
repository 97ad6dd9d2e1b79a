// The engine's cost does not grow with the number of groups that are pending or were closed.
#include <deque>
#include <numeric>
#include <random>

#include "base/wire.hpp"
#include "runtime/progress_engine.hpp"
#include "support/ranks.hpp"
#include "support/single_link_transport.hpp"

namespace unisono::testing {
namespace {

/// A link to a peer that sends only what the test queues.
class QueuedLink final : public Link {
 public:
  QueuedLink() : Link(LinkCapabilities{}) { was_connected_ = true; }

  bool is_writable(std::size_t /*size*/) override { return true; }
  void send(const FrameHeader& /*header*/, const std::byte* /*payload*/) override {}
  bool flush() override { return true; }
  const FrameHeader* peek() override {
    ++peek_count;
    return incoming.empty() ? nullptr : &incoming.front();
  }
  const std::byte* peek_payload() override { return &no_payload_; }
  bool receive_into(std::byte* /*payload*/) override { return true; }
  void release() override { incoming.pop_front(); }
  bool may_have_frames() override { return true; }
  void announce_notice() override {}
  bool are_notices_durable() override { return true; }
  std::uint32_t get_announced_notice_count() override { return 0; }

  std::deque<FrameHeader> incoming;
  std::size_t peek_count = 0;

 private:
  std::byte no_payload_{};
};

class ManyGroups : public ::testing::Test {
 protected:
  void receive_frame(std::uint64_t context_id, FrameKind kind) {
    link_.incoming.push_back({.context_id = context_id, .kind = static_cast<std::uint8_t>(kind)});
  }

  void open_and_close(std::uint64_t id, std::vector<int> peers) {
    const auto communicator = engine_.open({id, 0, std::move(peers), 64, 256});
    Operation close_operation(Operation::Type::close, communicator.get());
    engine_.start(close_operation);
    while (!engine_.has_completed()) engine_.poll();
    engine_.pop_completed();
  }

  std::size_t count_closed_records() {
    return engine_.get_router().get_closed_contexts().get_record_count();
  }

  QueuedLink link_;
  SingleLinkTransport transport_{link_};
  ProgressEngine engine_{transport_};
};

TEST_F(ManyGroups, APollVisitsOnlyAFewPendingGroups) {
  constexpr std::size_t group_count = 3000;
  std::vector<std::unique_ptr<Communicator>> communicators;
  std::deque<Message> receives;
  for (std::size_t id = 0; id < group_count; ++id) {
    communicators.push_back(engine_.open({id, 0, {0, 1}, 64, 256}));
    Message& receive = receives.emplace_back(communicators.back().get());
    receive.signature.kind = CallKind::receive;
    receive.rank = 1;
    engine_.start(receive);
    engine_.poll();
  }
  for (std::size_t id = 0; id < group_count; ++id) {
    receive_frame(id, FrameKind::eager);
    engine_.poll();
    ASSERT_TRUE(engine_.has_completed());
    ASSERT_EQ(&engine_.pop_completed(), &receives[id]);
  }
  engine_.poll();
  EXPECT_FALSE(engine_.is_busy());
  EXPECT_LT(link_.peek_count, 200 * group_count);
}

TEST_F(ManyGroups, AClosedGroupsRecordIsErasedOnceItsMembersHaveLeft) {
  for (std::uint64_t index = 0; index < 100; ++index) {
    const std::uint64_t id = wire::mix(0, index);
    open_and_close(id, {0, 1});
    EXPECT_EQ(count_closed_records(), 1U);
    receive_frame(id, FrameKind::leave);
    engine_.drain();
    ASSERT_EQ(count_closed_records(), 0U);
  }
}

TEST_F(ManyGroups, ClosedGroupsWithUnlinkedMembersShareARecord) {
  std::vector<std::uint64_t> ids(100);
  std::iota(ids.begin(), ids.end(), 1000);
  std::ranges::shuffle(ids, std::mt19937(1));
  for (const std::uint64_t id : ids) open_and_close(id, {0, 2});
  EXPECT_EQ(count_closed_records(), 1U);
  const ClosedContexts& closed = engine_.get_router().get_closed_contexts();
  for (std::uint64_t id = 990; id < 1110; ++id)
    EXPECT_EQ(closed.contains(id), id >= 1000 && id < 1100);
}

class ManyRealGroups : public OnEachTransport {};

TEST_P(ManyRealGroups, FinishInAnyOrder) {
  run(2, [](Group& world) {
    std::vector<Group> groups;
    std::vector<std::vector<int>> data;
    for (int index = 0; index < 300; ++index) {
      groups.push_back(world.subgroup(std::vector{0, 1}));
      data.emplace_back(index % 10 == 0 ? 200'000 : 100, index + world.rank());
    }
    std::vector<int> order(groups.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, std::mt19937(world.rank()));
    std::vector<Work> works;
    works.reserve(order.size());
    for (const int index : order) works.push_back(groups[index].all_reduce(data[index], {}, async));
    for (const Work& work : works) work.wait();
    for (const int index : order)
      EXPECT_EQ(std::ranges::count(data[index], 2 * index + 1), std::ssize(data[index]));
  });
}

UNISONO_ON_EACH_TRANSPORT(ManyRealGroups);

}  // namespace
}  // namespace unisono::testing
