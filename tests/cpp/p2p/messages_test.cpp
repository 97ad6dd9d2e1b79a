#include <random>
#include <set>

#include "base/bytes.hpp"
#include "support/ranks.hpp"
#include "support/reference.hpp"

namespace unisono::testing {
namespace {

Data generate_message(std::size_t bytes, int seed) {
  return generate_data(DataType::uint8, bytes, static_cast<std::uint64_t>(seed), Values::any);
}

class Messages : public OnEachTransport {};

TEST_P(Messages, OfEverySizeArriveIntact) {
  run(2, [](Group& group) {
    for (const int bytes : {0, 1, 208, 209, 65'536, 65'537, 3'000'001}) {
      const Data expected = generate_message(bytes, bytes);
      Data buffer = group.rank() == 0 ? expected : Data(expected.size());
      if (group.rank() == 0) {
        group.send(buffer, 1, bytes);
      } else {
        EXPECT_EQ(group.receive(buffer, 0, bytes).source(), 0);
      }
      EXPECT_TRUE(buffer == expected);
    }
  });
}

TEST_P(Messages, AreSentAndReceivedConcurrently) {
  for (const int size : {1, 2, 3}) {
    run(size, [size](Group& group) {
      const int next = (group.rank() + 1) % size;
      const int previous = (group.rank() + size - 1) % size;
      std::mt19937 random(size);
      for (int round = 0; round < 12; ++round) {
        const std::size_t bytes = random() % (round % 3 == 0 ? 300 : 900'000);
        const std::size_t increment = round % 2 * (random() % 400'000);  // Unequal sizes.
        const auto generate = [&](int rank) {
          return generate_message(bytes + rank * increment, round * size + rank);
        };
        Data input = generate(group.rank());
        Data separate_output(generate(previous).size());
        Data& output = round % 4 == 0 ? input : separate_output;
        const int source = round % 5 == 0 ? any_source : previous;
        EXPECT_EQ(group.send_receive(input, next, output, source, round, round).source(), previous);
        EXPECT_TRUE(output == generate(previous)) << "round " << round;
      }
    });
  }
}

TEST_P(Messages, AreOrderedWithinATagButNotAcrossTags) {
  constexpr int message_count = 300;
  constexpr int tag_count = 5;
  run(2, [](Group& group) {
    std::mt19937 random(1);
    std::vector<Data> sent;
    std::vector<Work> works;
    for (int i = 0; i < message_count; ++i) {
      sent.push_back(generate_message(random() % (i % 20 == 0 ? 400'000 : 9000), i));
      works.push_back(group.send(sent.back(), 1 - group.rank(), i % tag_count - 2, async));
    }
    for (int tag = tag_count - 1; tag >= 0; --tag) {
      for (int i = tag; i < message_count; i += tag_count) {
        Data received(sent[i].size());
        group.receive(received, 1 - group.rank(), tag - 2);
        EXPECT_TRUE(received == sent[i]) << i;
      }
    }
    for (const Work& work : works) work.wait();
  });
}

TEST_P(Messages, FromAnySourceReportTheirSenderEvenIfItHasClosed) {
  run(4, [](Group& group) {
    for (const std::size_t bytes : {16, 200'000}) {
      Data buffer = generate_message(bytes, group.rank());
      if (group.rank() != 0) {
        group.send(buffer, 0, static_cast<int>(bytes));
        continue;
      }
      std::set<int> senders;
      for (int i = 0; i < 3; ++i) {
        const int sender = group.receive(buffer, any_source, static_cast<int>(bytes)).source();
        EXPECT_TRUE(buffer == generate_message(bytes, sender));
        senders.insert(sender);
      }
      EXPECT_EQ(senders, (std::set{1, 2, 3}));
    }
  });
}

TEST_P(Messages, ToSelfCompleteInEitherOrder) {
  for (const int size : {1, 2}) {
    run(size, [](Group& group) {
      const Data sent = generate_message(MiB, group.rank());
      for (const int order : {0, 1, 2}) {
        Data received(sent.size());
        Work first = order == 0 ? group.receive(received, any_source, 3, async)
                                : group.send(sent, group.rank(), 3, {.async = order == 1});
        const Work second = order == 0 ? group.send(sent, group.rank(), 3)
                                       : group.receive(received, group.rank(), 3);
        first.wait();
        EXPECT_EQ((order == 0 ? first : second).source(), group.rank());
        EXPECT_TRUE(received == sent);
      }
    });
  }
}

TEST_P(Messages, FromAnySourceMatchASendToSelfAfterAllPeersHaveClosed) {
  run(2, [](Group& group) {
    if (group.rank() == 1) return;
    std::array values{0, 7};
    const Work receive_work = group.receive({values.data(), 1}, any_source, 0, async);
    EXPECT_FALSE(receive_work.wait_for(200ms));
    group.send({&values[1], 1}, 0);
    receive_work.wait();
    EXPECT_EQ(values[0], 7);
  });
}

TEST_P(Messages, ThatAreUnmatchedDoNotBlockCollectives) {
  run(2, [](Group& group) {
    const Data sent = generate_message(8 * MiB, 1);
    const Work send_work = group.send(sent, 1 - group.rank(), 0, async);
    std::vector<int> ones(500'000, 1);
    group.all_reduce(ones);
    EXPECT_EQ(ones.back(), 2);
    Data received(sent.size());
    group.receive(received, 1 - group.rank());
    send_work.wait();
    EXPECT_TRUE(received == sent);
  });
}

TEST_P(Messages, WhoseHandlesWereDroppedReachALateReceiver) {
  const Data sent = generate_message(MiB, 2);
  run(2, [&](Group& group) {
    if (group.rank() == 1) std::this_thread::sleep_for(200ms);
    for (int tag = 0; tag < 3; ++tag) {
      if (group.rank() == 0) {
        group.send(sent, 1, tag, async);
      } else {
        Data received(sent.size());
        group.receive(received, 0, tag);
        EXPECT_TRUE(received == sent);
      }
    }
  });
}

TEST_P(Messages, OfTheWrongSizeFailWithoutWritingTheBuffer) {
  run(2, [](Group& group) {
    std::vector<int> buffer(group.rank() == 0 ? 3 : 4, group.rank());
    const auto text = expect_error_message(ErrorKind::mismatch, [&] {
      group.rank() == 0 ? group.send(buffer, 1, 9) : group.receive(buffer, 0, 9);
      group.barrier();
    });
    EXPECT_THAT(text, AllOf(HasSubstr("sent 12 bytes with tag 9"), HasSubstr("expected 16")));
    EXPECT_EQ(buffer[0], group.rank());
  });
}

TEST_P(Messages, ThatAreShorterFillTheStartOfTheBufferIfAllowed) {
  run(2, [](Group& group) {
    const Data initial = generate_message(400'000, 1);
    for (const int source : {1 - group.rank(), group.rank()}) {
      for (const bool is_posted_first : {true, false}) {
        for (const int bytes : {0, 1, 209, 65'536, 65'537, 399'999, 400'000}) {
          const Data sent = generate_message(bytes, bytes + 2);
          Data buffer = initial;
          const auto start_send = [&] { return group.send(sent, source, 0, async); };
          const auto start_receive = [&] {
            return group.receive(buffer, source, 0,
                                 {.async = true, .allows_shorter_message = true});
          };
          const Work first = is_posted_first ? start_receive() : start_send();
          group.barrier();
          const Work second = is_posted_first ? start_send() : start_receive();
          first.wait();
          second.wait();
          Data expected = initial;
          std::ranges::copy(sent, expected.begin());
          EXPECT_TRUE(buffer == expected) << bytes;
        }
      }
    }
  });
}

// The receiver must return the credit of each message's size, not of its buffer's size.
TEST_P(Messages, ThatAreShorterStayEagerBeyondTheCreditWindow) {
  run(2, [](Group& group) {
    const Data sent = generate_message(20'000, 3);
    Data buffer(300'000);
    for (int i = 0; i < 100; ++i) {
      if (group.rank() == 0) group.send(sent, 1, 0, {.timeout = 20s});
      group.barrier();
      if (group.rank() == 1) group.receive(buffer, 0, 0, {.allows_shorter_message = true});
      group.barrier();
    }
  });
}

TEST_P(Messages, ThatAreLongerFailEvenIfShorterOnesAreAllowed) {
  for (const std::size_t capacity : {16, 200'000}) {
    run(2, [&](Group& group) {
      const Data initial = generate_message(capacity + 1 - group.rank(), group.rank());
      Data buffer = initial;
      const auto text = expect_error_message(ErrorKind::mismatch, [&] {
        group.rank() == 0 ? group.send(buffer, 1)
                          : group.receive(buffer, 0, 0, {.allows_shorter_message = true});
        group.barrier();
      });
      EXPECT_THAT(text, HasSubstr("expected at most " + std::to_string(capacity)));
      EXPECT_TRUE(buffer == initial);
    });
  }
}

constexpr Millis short_timeout = 200ms;
const CallOptions deferred_timeout{
    .async = true, .timeout = short_timeout, .timeout_starts_at_wait = true};

TEST_P(Messages, WithADeferredTimeoutOutlastItUntilAwaited) {
  run(2, [](Group& group) {
    const Data sent = generate_message(MiB, 4);
    Data received(sent.size());
    if (group.rank() == 1) {
      group.barrier();
      group.receive(received, 0, 1);
      group.send(sent, 0, 2);
    } else {
      const std::array works{group.send(sent, 1, 1, deferred_timeout),
                             group.receive(received, 1, 2, deferred_timeout)};
      for (const Work& work : works) {
        work.then([](const std::exception_ptr&) {});
        EXPECT_FALSE(work.done());
        EXPECT_FALSE(work.wait_for(2 * short_timeout));
      }
      group.barrier();
      for (const Work& work : works) EXPECT_TRUE(work.wait_for(test_timeout));
    }
    EXPECT_TRUE(received == sent);
  });
}

TEST_P(Messages, WithADeferredTimeoutFailTheGroupOneTimeoutAfterWaitOrClose) {
  enum class Trigger : std::uint8_t { wait_for_send, wait_for_receive, close };
  for (const auto trigger : {Trigger::wait_for_send, Trigger::wait_for_receive, Trigger::close}) {
    run(2, [&](Group& group) {
      const bool is_receive = trigger == Trigger::wait_for_receive;
      Data buffer(MiB);
      const auto text = expect_error_message(ErrorKind::timeout, [&] {
        if (group.rank() == 1) return group.receive(buffer, 0, 1).wait();
        const Work work = is_receive ? group.receive(buffer, 1, 7, deferred_timeout)
                                     : group.send(buffer, 1, 7, deferred_timeout);
        std::this_thread::sleep_for(2 * short_timeout);
        EXPECT_FALSE(work.done());
        const Instant start = Clock::now();
        if (trigger == Trigger::close) group.close();
        EXPECT_THROW(work.wait(), Error);
        EXPECT_GE(Clock::now() - start, short_timeout - tick_interval);
        work.wait();
      });
      EXPECT_THAT(text, AllOf(HasSubstr("timed out after 0.2 s, waiting for rank 1"),
                              HasSubstr(is_receive ? "to send 1048576 bytes with tag 7"
                                                   : "to receive 1048576 bytes with tag 7")));
    });
  }
}

const Scenario exit_during_deferred_receive("exit_during_deferred_receive", [](Group& group) {
  std::array value{0};
  const Work work = group.rank() == 0 ? group.receive(value, 1, 0, deferred_timeout) : Work();
  group.barrier();
  if (group.rank() == 1) {
    std::this_thread::sleep_for(2 * short_timeout);
    std::_Exit(0);
  }
  ASSERT_TRUE(wait_until([&] { return work.done(); }));
  expect_error(ErrorKind::peer_lost, [&] { work.wait(); });
});

TEST_P(Messages, WithADeferredTimeoutReportALostPeerWithoutAWait) {
  for (const os::Exit& exit : run_processes("exit_during_deferred_receive", 2, GetParam()))
    EXPECT_FALSE(exit.has_failed());
}

UNISONO_ON_EACH_TRANSPORT(Messages);

}  // namespace
}  // namespace unisono::testing
