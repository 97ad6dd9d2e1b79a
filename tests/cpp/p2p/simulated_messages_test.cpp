// Probes, wildcards, fragments and parts on simulated links, under seeded schedules.
#include "api/message_call.hpp"
#include "support/ranks.hpp"
#include "support/simulation.hpp"

namespace unisono::testing {
namespace {

constexpr int messages_per_pair = 4;

/// Sends messages to every rank, tagged with their index, and receives its own one at a time.
class MessagingRank {
 public:
  MessagingRank(Simulation& simulation, int rank, int rank_count, std::uint64_t seed)
      : transport_(simulation.get_transport(rank)),
        rank_(rank),
        seed_(seed),
        random_(seed + static_cast<std::uint64_t>(rank)),
        next_tags_(static_cast<std::size_t>(rank_count)) {
    auto peers = std::ranges::to<std::vector>(std::views::iota(0, rank_count));
    communicator_ = engine_.open({2, rank, std::move(peers), 8 * KiB, 32 * KiB});
    for (int tag = 0; tag < messages_per_pair; ++tag) {
      for (int peer = 0; peer < rank_count; ++peer) {
        const ConstBytes data = payloads_.emplace_back(generate_payload(rank, peer, tag));
        const std::size_t split = random_() % (data.size() + 1);
        const std::array<ConstBuffer, 2> parts{data.first(split), data.subspan(split)};
        start(CallKind::send, std::span<const ConstBuffer>(parts), {peer, tag});
      }
    }
    start_next();
  }

  void run_turn() {
    transport_.wait({});
    if (random_() % 8 == 0) engine_.drain();
    engine_.poll();
    while (engine_.has_completed()) {
      const auto& message = static_cast<const Message&>(engine_.pop_completed());
      --pending_count_;
      has_failed |= message.error != nullptr;
      if (!has_failed && message.signature.kind != CallKind::send) handle_result(message);
    }
  }

  [[nodiscard]] bool has_ended() const { return pending_count_ == 0; }

  bool has_failed = false;

 private:
  [[nodiscard]] Data generate_payload(int from, int to, int tag) const {
    std::mt19937_64 random(seed_ * 1000 + static_cast<std::uint64_t>(from * 100 + to * 10 + tag));
    const std::size_t size = random() % (random() % 2 == 0 ? 300 : 90'000);
    return generate_data(DataType::uint64, size / 8, random(), Values::any);
  }

  template <class Payload>
  void start(CallKind kind, const Payload& payload, Address address) {
    Message& message = messages_.emplace_back(communicator_.get());
    message.signature.kind = kind;
    set_payload(message, payload);
    set_address(message, address, static_cast<int>(next_tags_.size()));
    ++pending_count_;
    engine_.start(message);
  }

  void start_receive(Address address) {
    const Allocator allocate = [this](std::size_t size) {
      received_.resize(size);
      return received_.data();
    };
    start(CallKind::receive, allocate, address);
  }

  void start_next() {
    const auto source = static_cast<int>(random_() % next_tags_.size());
    if (std::ranges::min(next_tags_) == messages_per_pair) return;
    const bool has_source = next_tags_[source] < messages_per_pair && random_() % 2 == 0;
    const Address address{has_source ? source : any_source, any_tag};
    if (random_() % 3 == 0) return start_receive(address);
    start(CallKind::probe, random_() % 2 == 0 ? ProbeMode::blocking : ProbeMode::immediate,
          address);
  }

  void handle_result(const Message& message) {
    const auto [source, tag, bytes] = message.get_status();
    if (source < 0) return start_next();
    ASSERT_EQ(tag, next_tags_[source]);
    const Data expected = generate_payload(source, rank_, tag);
    ASSERT_EQ(bytes, expected.size());
    if (message.signature.kind == CallKind::probe) return start_receive({source, tag});
    ASSERT_TRUE(to_string_view(received_) == to_string_view(expected));
    ++next_tags_[source];
    start_next();
  }

  Transport& transport_;
  int rank_;
  std::uint64_t seed_;
  std::mt19937_64 random_;
  std::vector<int> next_tags_;
  std::deque<Data> payloads_;
  std::deque<Message> messages_;
  Data received_;
  int pending_count_ = 0;
  std::unique_ptr<Communicator> communicator_;
  ProgressEngine engine_{transport_};
};

TEST(SimulatedMessages, ArriveInOrderUnderAnyScheduleOrFailAfterADeath) {
  for (std::uint64_t seed = 0; seed < get_seed_count(90) && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    std::mt19937_64 random(seed);
    std::vector<int> hosts(2 + seed % 2);
    for (int& host : hosts) host = static_cast<int>(random() % 3 / 2);
    Simulation simulation(hosts, seed);
    std::deque<MessagingRank> ranks;
    for (int rank = 0; rank < std::ssize(hosts); ++rank)
      ranks.emplace_back(simulation, rank, static_cast<int>(hosts.size()), seed);
    const bool has_death = seed % 3 == 0;
    const std::uint64_t death_turn = has_death ? random() % 60 : UINT64_MAX;
    const auto is_running = [](const MessagingRank& rank) { return !rank.has_ended(); };
    const auto survivors = std::views::drop(ranks, has_death ? 1 : 0);
    for (std::uint64_t turn = 0; std::ranges::any_of(survivors, is_running); ++turn) {
      ASSERT_LT(turn, 100'000U) << "the ranks hang";
      if (turn == death_turn) simulation.kill_rank(0);
      const std::size_t index = random() % ranks.size();
      if (index != 0 || turn < death_turn) ranks[index].run_turn();
    }
    EXPECT_TRUE(has_death || std::ranges::none_of(ranks, &MessagingRank::has_failed));
  }
}

}  // namespace
}  // namespace unisono::testing
