// Probes, wildcard tags, serialized messages, and waiting for several operations.
#include <random>

#include "base/bytes.hpp"
#include "support/ranks.hpp"
#include "support/reference.hpp"

namespace unisono::testing {
namespace {

Data generate_bytes(std::size_t size, std::uint64_t seed) {
  return generate_data(DataType::uint8, size, seed, Values::any);
}

Allocator make_allocator(Data& storage) {
  return [&storage](std::size_t size) {
    storage.resize(size);
    return storage.data();
  };
}

class Matching : public OnEachTransport {};

TEST_P(Matching, AProbeDescribesEachSendersMessagesInOrderWithoutReceivingThem) {
  constexpr int message_count = 40;
  const auto get_size = [](int index) -> std::size_t {
    return index % 7 == 0 ? 90'000 + index : index - 1;
  };
  run(3, [&](Group& group) {
    if (group.rank() != 0) {
      for (int i = 0; i < message_count; ++i)
        group.send(ConstBytes(generate_bytes(get_size(i), i + group.rank())), 0, 20 - i);
      return;
    }
    std::array next_index{0, 0, 0};
    for (int i = 0; i < 2 * message_count; ++i) {
      const int source = i % 3 == 0 && next_index[2] < message_count ? 2 : any_source;
      std::optional<Work> probed;
      if (i % 2 == 0) probed = group.probe(source);
      while (!probed) probed = group.try_probe(source);
      ASSERT_TRUE(source == any_source || probed->source() == source);
      const int index = next_index.at(probed->source())++;
      ASSERT_EQ(probed->tag(), 20 - index);
      ASSERT_EQ(probed->message_bytes(), get_size(index));
      Data buffer(probed->message_bytes());
      EXPECT_EQ(group.receive(buffer, probed->source(), any_tag).tag(), 20 - index);
      EXPECT_TRUE(buffer == generate_bytes(buffer.size(), index + probed->source()));
    }
    EXPECT_FALSE(group.try_probe());
  });
}

TEST_P(Matching, AMessageGoesToTheOldestReceiveAndIsThenHiddenFromProbes) {
  run(2, [](Group& group) {
    const int peer = 1 - group.rank();
    const Work probe = group.probe(any_source, any_tag, async);
    const std::vector<std::pair<int, int>> patterns{
        {any_source, any_tag}, {peer, 5}, {peer, any_tag}, {any_source, 5}, {any_source, any_tag}};
    std::vector<int> received(patterns.size());
    std::vector<Work> works;
    works.reserve(patterns.size());
    for (const auto& [source, tag] : patterns)
      works.push_back(group.receive({&received[works.size()], 1}, source, tag, async));
    group.barrier();
    for (int i = 0; i < std::ssize(patterns); ++i) group.send({&i, 1}, peer, 5);
    wait_all(works);
    EXPECT_EQ(received, (std::vector{0, 1, 2, 3, 4}));
    EXPECT_FALSE(probe.done());
    group.barrier();
    group.send(received, peer, 6);
    probe.wait();
    EXPECT_EQ(probe.tag(), 6);
  });
}

// In shared memory these sizes travel as two fragments, which may arrive before or after the call
// that matches them.
TEST_P(Matching, EagerMessagesArriveIntactWheneverTheirReceiveIsPosted) {
  const auto body = [](Group& group) {
    constexpr int message_count = 60;
    const auto generate_message = [](int index, int rank) {
      return generate_bytes(32'760 + (index * 7919 + rank) % 32'777, 3 * index + rank);
    };
    if (group.rank() != 0) {
      for (int i = 0; i < message_count; ++i)
        group.send(ConstBytes(generate_message(i, group.rank())), 0, i);
      return;
    }
    std::array next_index{0, 0, 0};
    for (int i = 0; i < (group.size() - 1) * message_count; ++i) {
      const int source = i % 3 == 0 ? any_source : group.probe().source();
      if (i % 3 == 1) {
        ASSERT_TRUE(group.try_probe(source, next_index.at(source)));
      }
      Data buffer(64 * KiB);
      const Work work =
          group.receive(buffer, any_source, any_tag, {.allows_shorter_message = true});
      ASSERT_TRUE(source == any_source || work.source() == source);
      buffer.resize(work.message_bytes());
      ASSERT_TRUE(buffer == generate_message(next_index.at(work.source())++, work.source())) << i;
    }
  };
  run(2, body);
  run(3, body);
}

TEST_P(Matching, AProbeTimesOutOrReportsThatAllPeersHaveClosed) {
  run(1, [](Group& group) {
    EXPECT_THAT(expect_error_message(ErrorKind::timeout,
                                     [&] { group.probe(0, any_tag, {.timeout = 10ms}); }),
                AllOf(HasSubstr("probe failed"), HasSubstr("to send a message with any tag")));
  });
  for (const int source : {1, any_source}) {
    run(2, [&](Group& group) {
      if (group.rank() == 0) expect_error(ErrorKind::peer_lost, [&] { group.probe(source); });
    });
  }
}

const Scenario exit_during_polling("exit_during_polling", [](Group& group) {
  group.barrier();
  if (group.rank() == 1) std::_Exit(0);
  expect_error(ErrorKind::peer_lost,
               [&] { wait_until([&] { return group.try_probe().has_value(); }); });
});

TEST_P(Matching, PollingReportsALostPeer) {
  for (const os::Exit& exit : run_processes("exit_during_polling", 2, GetParam()))
    EXPECT_FALSE(exit.has_failed());
}

TEST_P(Matching, SerializedPartsArriveAsOneMessage) {
  for (const int size : {1, 2}) {
    run(size, [size](Group& group) {
      const int peer = size - 1 - group.rank();
      std::mt19937 random(1);
      for (int round = 0; round < 24; ++round) {
        const std::size_t total = random() % (round % 2 == 0 ? 900'000 : 70'000 / round);
        const Data sent = generate_bytes(round == 0 ? 0 : total, round + group.rank());
        std::vector<ConstBuffer> parts;
        for (ConstBytes rest = sent; !rest.empty(); rest = rest.subspan(parts.back().count))
          parts.emplace_back(slice(rest, 0, random() % 4 == 0 ? 0 : 1 + random() % total));
        Data received;
        Work work;
        if (round % 3 == 0) {
          work = group.send_receive_serialized(parts, peer, make_allocator(received), peer, 3, 3);
        } else {
          work = group.receive_serialized(make_allocator(received), any_source, any_tag, async);
          group.send_serialized(parts, peer, 3);
          work.wait();
        }
        EXPECT_TRUE(received == generate_bytes(sent.size(), round + peer)) << round;
        EXPECT_EQ(work.message_bytes(), sent.size());
        EXPECT_EQ(work.tag(), 3);
      }
    });
  }
}

TEST_P(Matching, ASerializedMessageDoesNotMatchAnArray) {
  run(2, [](Group& group) {
    Data data(8);
    const auto text = expect_error_message(ErrorKind::mismatch, [&] {
      group.rank() == 0 ? group.send(data, 1) : group.receive_serialized(make_allocator(data), 0);
      group.barrier();
    });
    EXPECT_THAT(text, AllOf(HasSubstr("sent an array"), HasSubstr("expected a serialized object")));
  });
}

TEST_P(Matching, AFailedAllocationFailsTheGroup) {
  run(2, [](Group& group) {
    const Allocator refuse = [](std::size_t) -> std::byte* { throw std::length_error("too long"); };
    const auto text = expect_error_message(ErrorKind::system, [&] {
      group.rank() == 0 ? group.send_serialized({}, 1) : group.receive_serialized(refuse, 0);
      group.barrier();
    });
    EXPECT_THAT(text, HasSubstr("too long"));
  });
}

TEST_P(Matching, SendReceiveOmitsTheHalfWithNoRank) {
  run(3, [](Group& group) {
    const int rank = group.rank();
    std::array value{10 + rank};
    const Work work = group.send_receive(value, rank == 2 ? no_rank : rank + 1, value,
                                         rank == 0 ? no_rank : rank - 1);
    EXPECT_EQ(work.source(), rank - 1);
    EXPECT_EQ(value[0], 10 + std::max(rank - 1, 0));
    expect_error(ErrorKind::invalid_argument,
                 [&] { group.send_receive(value, 0, value, 0, 0, 0, async); });
    expect_error(ErrorKind::invalid_argument, [&] { group.send(value, 0, any_tag); });
  });
}

TEST_P(Matching, WaitAnyReturnsTheOperationsInOrderOfCompletion) {
  run(2, [](Group& group) {
    const std::array order{2, 0, 1};
    if (group.rank() == 1) {
      for (const int tag : order) {
        group.barrier();
        group.send(order, 0, tag);
      }
      return;
    }
    std::array<std::array<int, 3>, 3> buffers{};
    std::vector<Work> works(3);
    for (int tag = 0; tag < 3; ++tag) works[tag] = group.receive(buffers[tag], 1, tag, async);
    for (const int tag : order) {
      EXPECT_FALSE(wait_any_for(works, 1ms));
      EXPECT_FALSE(wait_all_for(works, 1ms));
      group.barrier();
      const auto done = works.begin() + static_cast<std::ptrdiff_t>(wait_any(works));
      EXPECT_EQ(done->tag(), tag);
      works.erase(done);
    }
    expect_error(ErrorKind::invalid_argument, [&] { wait_any(works); });
  });
}

TEST_P(Matching, WaitAnyCoversUnrelatedGroupsAndThrowsAnError) {
  run(2, [](Group& group) {
    Group other(*KeyValueStore::in_memory(), 0, 1);
    std::array values{0, 0, 7};
    const std::array works{other.receive({values.data(), 1}, 0, 0, async),
                           group.receive({&values[1], 1}, 1 - group.rank(), 0, async)};
    group.send({&values[2], 1}, 1 - group.rank());
    EXPECT_EQ(wait_any(works), 1U);
    other.abort();
    expect_error(ErrorKind::aborted, [&] { wait_any(std::span(works).first(1)); });
    expect_error(ErrorKind::aborted, [&] { wait_all(works); });
  });
}

UNISONO_ON_EACH_TRANSPORT(Matching);

}  // namespace
}  // namespace unisono::testing
