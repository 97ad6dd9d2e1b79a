// The contract of Link, on each transport and on the simulator's models of them. One thread drives
// both ends. Rank 0 sends and rank 1 receives, unless a test says otherwise.
#include "base/wire.hpp"
#include "os/shared_memory.hpp"
#include "os/thread.hpp"
#include "support/ranks.hpp"
#include "support/simulation.hpp"
#include "transport/connection_manager.hpp"

namespace unisono::testing {
namespace {

struct LinkKind {
  const char* name;
  bool is_simulated;
  TransportChoice choice;
  Encryption encryption = Encryption::remote;
  int stream_count = 1;
  int worker_count = 0;
};

std::ostream& operator<<(std::ostream& stream, const LinkKind& kind) { return stream << kind.name; }

// Negotiates through the link factories, as Endpoint::create() does.
std::array<std::unique_ptr<ConnectionManager>, 2> create_manager_pair(const LinkKind& kind) {
  const std::array keys{tcp::KeyPair::generate(), tcp::KeyPair::generate()};
  std::array<ConnectionPlan, 2> plans;
  ConnectionPlan::Blobs offers;
  for (int rank = 0; ConnectionPlan& plan : plans) {
    plan.rank = rank++;
    plan.peers.resize(2);
    plan.choice = kind.choice;
    plan.keys.emplace(keys[plan.rank]);
    plan.keys->add_peer(1 - plan.rank, keys[1 - plan.rank].get_public_key());
    plan.encryption = kind.encryption;
    // Rank 1 dials, so rank 0 has to request its streams.
    plan.streams->fixed_count = plan.rank == 0 ? kind.stream_count : 1;
    plan.label = os::generate_random_hex(os::SharedMemory::label_digits);
    plan.listener = Listener::open({os::loopback});
    offers.push_back(plan.create_offer());
  }
  const ConnectionPlan::Blobs replies{plans[0].read_offers(offers), plans[1].read_offers(offers)};
  for (ConnectionPlan& plan : plans) plan.read_replies(replies);
  return {std::make_unique<ConnectionManager>(std::move(plans[0])),
          std::make_unique<ConnectionManager>(std::move(plans[1]))};
}

class LinkContract : public ::testing::TestWithParam<LinkKind> {
 protected:
  static constexpr std::array<std::size_t, 8> payload_sizes{0,
                                                            1,
                                                            max_inline_bytes,
                                                            max_inline_bytes + 1,
                                                            16 * KiB + 1,
                                                            max_slot_chunk_bytes,
                                                            max_slot_chunk_bytes + 1,
                                                            max_payload_bytes};

  void SetUp() override {
    const bool is_local = GetParam().choice == TransportChoice::automatic;
    if (GetParam().is_simulated) {
      simulation_.emplace(std::vector{0, is_local ? 0 : 1}, 1);
      // To explore schedules, the simulator delays even the frames of a synchronous link.
      if (is_local) simulation_->disable_delays();
      transports_ = {&simulation_->get_transport(0), &simulation_->get_transport(1)};
    } else {
      managers_ = create_manager_pair(GetParam());
      for (std::size_t rank = 0; rank < 2; ++rank) {
        thread_pools_[rank].set_idle_core_count(GetParam().worker_count);
        managers_[rank]->set_thread_pool(thread_pools_[rank]);
      }
      transports_ = {managers_[0].get(), managers_[1].get()};
    }
    sender_ = &transports_[0]->get_link(1);
    receiver_ = &transports_[1]->get_link(0);
    drive_until([&] { return sender_->was_connected() && receiver_->was_connected(); });
    ASSERT_EQ(sender_->get_capabilities().requires_slots, is_local);
    drive_until([&] {
      if (std::cmp_equal(sender_->window_scale, GetParam().stream_count)) return true;
      send_frame(64 * KiB);
      expect_frame(64 * KiB);
      return false;
    });
  }

  void drive_until(const std::function<bool()>& condition) {
    for (const Instant deadline = deadline_after(test_timeout); !condition();) {
      if (Clock::now() >= deadline) throw std::runtime_error("drive_until() timed out");
      for (Transport* transport : transports_) {
        if (transport != nullptr) transport->wait(Millis(0));
      }
      std::this_thread::yield();
    }
  }

  static FrameHeader make_header(std::uint32_t sequence, std::size_t size) {
    return {wire::mix(1, sequence),
            wire::mix(2, sequence),
            sequence,
            static_cast<std::uint32_t>(size),
            -3,
            0x1234,
            5,
            6};
  }

  static Data make_payload(const FrameHeader& header) {
    Data payload(header.size + 8);
    for (std::size_t offset = 0; offset < header.size; offset += 8) {
      const std::uint64_t word = wire::mix(header.sequence, offset);
      std::memcpy(&payload[offset], &word, 8);
    }
    payload.resize(header.size);
    return payload;
  }

  bool try_send(std::size_t size) {
    if (!sender_->is_writable(size)) return false;
    const FrameHeader header = make_header(sent_count_, size);
    Data payload = make_payload(header);
    std::byte* source = payload.data();
    if (sender_->get_capabilities().requires_slots && size > max_inline_bytes) {
      source = sender_->get_pair_slot(size);
      if (source == nullptr) source = transports_[0]->reserve_slot(size);
      if (source == nullptr) return false;
      std::ranges::copy(payload, source);
    }
    sender_->send(header, source);
    std::ranges::fill(payload, std::byte{0xee});  // The link must not retain a pointer to it.
    ++sent_count_;
    return true;
  }

  void send_frame(std::size_t size) {
    drive_until([&] { return try_send(size); });
  }

  void fill_link(std::size_t size) {
    while (try_send(size)) ASSERT_LT(sent_count_, 10'000U) << "the link has no back-pressure";
  }

  /// Waits for the next header, checks it, and returns the payload that must follow.
  Data expect_header(std::size_t size) {
    drive_until([&] { return receiver_->peek() != nullptr; });
    const FrameHeader expected = make_header(received_count_++, size);
    EXPECT_TRUE(receiver_->may_have_frames());
    EXPECT_EQ(std::memcmp(receiver_->peek(), &expected, sizeof expected), 0) << expected.sequence;
    return make_payload(expected);
  }

  void expect_frame(std::size_t size) {
    const Data expected = expect_header(size);
    const std::byte* payload = nullptr;
    drive_until([&] { return (payload = receiver_->peek_payload()) != nullptr; });
    EXPECT_TRUE(to_string_view({payload, size}) == to_string_view(expected)) << size << " bytes";
    EXPECT_TRUE(receiver_->is_intact());
    receiver_->release();
  }

  void expect_sent_frames(std::size_t size) {
    while (received_count_ < sent_count_) expect_frame(size);
  }

  void expect_sender_exit() {
    drive_until([&] { return receiver_->peek() == nullptr && receiver_->is_disconnected(); });
    EXPECT_TRUE(receiver_->has_exited());
    EXPECT_EQ(receiver_->get_disconnect_reason(), "exited");
    EXPECT_FALSE(receiver_->is_writable(0));
  }

  /// Closes the sender's sockets without a shutdown, as the end of its process would.
  void kill_sender() {
    transports_[0] = nullptr;
    simulation_ ? simulation_->kill_rank(0) : managers_[0].reset();
  }

  std::optional<Simulation> simulation_;
  std::array<ThreadPool, 2> thread_pools_;
  std::array<std::unique_ptr<ConnectionManager>, 2> managers_;
  std::array<Transport*, 2> transports_{};  // Null if drive_until() must not drive it.
  Link* sender_ = nullptr;
  Link* receiver_ = nullptr;
  std::uint32_t sent_count_ = 0;
  std::uint32_t received_count_ = 0;
};

TEST_P(LinkContract, DeliversFramesOfEverySizeInOrder) {
  const auto get_size = [](std::uint32_t index) { return payload_sizes[index * 3 % 8]; };
  EXPECT_EQ(receiver_->peek(), nullptr);
  while (received_count_ < 80) {
    drive_until([&] { return try_send(get_size(sent_count_)) || received_count_ < sent_count_; });
    while (sent_count_ < 80 && try_send(get_size(sent_count_))) {
    }
    expect_frame(get_size(received_count_));
  }
}

TEST_P(LinkContract, CopiesOrDiscardsAPayloadWithReceiveInto) {
  for (const std::size_t size : payload_sizes) {
    send_frame(size);
    expect_header(size);
    drive_until([&] { return receiver_->receive_into(nullptr); });
    receiver_->release();

    send_frame(size);
    Data expected = expect_header(size);
    Data buffer(size + 1, std::byte{0xa5});
    expected.push_back(buffer.back());
    drive_until([&] { return receiver_->receive_into(buffer.data()); });
    receiver_->release();
    EXPECT_TRUE(buffer == expected) << size << " bytes";

    send_frame(size);
    expected = expect_header(size);
    buffer.resize(size);
    receiver_->peek_payload();
    drive_until([&] { return receiver_->receive_into(buffer.data()); });
    receiver_->release();
    EXPECT_TRUE(buffer == expected) << size << " bytes, after peek_payload()";
  }
}

TEST_P(LinkContract, BlocksTheSenderUntilTheReceiverReleasesFrames) {
  fill_link(max_payload_bytes);
  EXPECT_GT(sent_count_, 0U);
  EXPECT_FALSE(sender_->is_disconnected());
  expect_sent_frames(max_payload_bytes);
  drive_until([&] { return sender_->is_writable(max_payload_bytes) && sender_->flush(); });
}

TEST_P(LinkContract, HasTheCapabilitiesThatItStates) {
  constexpr std::size_t size = 4 * KiB;
  const LinkCapabilities capabilities = sender_->get_capabilities();
  send_frame(size);
  if (capabilities.is_synchronous) {
    EXPECT_TRUE(sender_->flush());
  }
  if (capabilities.is_synchronous || capabilities.is_spinnable) {
    EXPECT_NE(receiver_->peek(), nullptr) << "without Transport::wait()";
  }
  expect_header(size);
  if (capabilities.has_mapped_payloads) {
    EXPECT_NE(receiver_->peek_payload(), nullptr);
  }
  drive_until([&] { return receiver_->peek_payload() != nullptr; });
  std::byte* reusable = receiver_->get_reusable_payload();
  EXPECT_EQ(reusable, capabilities.has_pair_slots ? receiver_->peek_payload() : nullptr);
  receiver_->release();
  EXPECT_EQ(receiver_->get_pair_slot(size), reusable);
}

TEST_P(LinkContract, CountsNoticesWhileTheLinkIsFull) {
  fill_link(max_payload_bytes);
  EXPECT_EQ(receiver_->get_announced_notice_count(), 0U);
  sender_->announce_notice();
  sender_->announce_notice();
  drive_until([&] { return receiver_->get_announced_notice_count() == 2; });
  EXPECT_EQ(sender_->get_announced_notice_count(), 0U);
}

TEST_P(LinkContract, DeliversFlushedFramesAndDurableNoticesAfterAnExit) {
  send_frame(4 * KiB);
  send_frame(64 * KiB);
  sender_->announce_notice();
  drive_until([&] { return sender_->flush() && sender_->are_notices_durable(); });
  kill_sender();
  expect_frame(4 * KiB);
  expect_frame(64 * KiB);
  expect_sender_exit();
  EXPECT_EQ(receiver_->get_announced_notice_count(), 1U);
}

TEST_P(LinkContract, DoesNotReportALocalDisconnectAsAnExit) {
  simulation_ ? simulation_->cut_link(0, 1)
              : static_cast<SocketLink*>(sender_)->disconnect("is cut off");
  drive_until([&] { return sender_->is_disconnected(); });
  EXPECT_EQ(sender_->get_disconnect_reason(), "is cut off");
  EXPECT_FALSE(sender_->has_exited());
  EXPECT_FALSE(sender_->is_writable(0));
}

TEST_P(LinkContract, LosesNoFramesInAShutdown) {
  constexpr std::size_t size = 64 * KiB;
  // Unread input would make a plain close reset the connection.
  drive_until([&] { return receiver_->is_writable(0); });
  receiver_->send({}, nullptr);
  send_frame(size);
  while (sent_count_ < 16 && try_send(size)) {
  }
  // A real shutdown blocks until the receiver has read everything.
  const auto shutdown = os::start_async(
      [transport = std::exchange(transports_[0], nullptr)] { transport->shut_down(); });
  if (simulation_) shutdown.wait();
  expect_sent_frames(size);
  expect_sender_exit();
}

INSTANTIATE_TEST_SUITE_P(
    Over, LinkContract,
    ::testing::Values(
        LinkKind{.name = "shm", .is_simulated = false, .choice = TransportChoice::automatic},
        LinkKind{.name = "tcp", .is_simulated = false, .choice = TransportChoice::tcp},
        LinkKind{.name = "tls",
                 .is_simulated = false,
                 .choice = TransportChoice::tcp,
                 .encryption = Encryption::all},
        LinkKind{.name = "tcp_streams",
                 .is_simulated = false,
                 .choice = TransportChoice::tcp,
                 .stream_count = 3},
        LinkKind{.name = "tls_streams_and_workers",
                 .is_simulated = false,
                 .choice = TransportChoice::tcp,
                 .encryption = Encryption::all,
                 .stream_count = 8,
                 .worker_count = 2},
        LinkKind{
            .name = "simulated_shm", .is_simulated = true, .choice = TransportChoice::automatic},
        LinkKind{.name = "simulated_tcp", .is_simulated = true, .choice = TransportChoice::tcp}),
    [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace unisono::testing
