#include <atomic>
#include <random>

#include "kernels/thread_pool.hpp"
#include "os/shared_memory.hpp"
#include "support/ranks.hpp"
#include "support/reference.hpp"
#include "transport/shm/buffer_exporter.hpp"
#include "transport/shm/shm_link.hpp"

namespace unisono::testing {
namespace {

/// A buffer in ordinary memory, or at an unaligned offset in a block from Group::allocate().
struct TestBuffer {
  TestBuffer(Group& group, bool shared, const Data& contents, DataType type)
      : block(group.allocate(shared ? contents.size() + MiB : 0)),
        ordinary(shared ? 0 : contents.size()),
        bytes(shared ? block.get() + 3 * size_of(type) : ordinary.data(), contents.size()),
        buffer(bytes.data(), bytes.size() / size_of(type), type) {
    std::ranges::copy(contents, bytes.begin());
  }

  [[nodiscard]] bool equals(ConstBytes expected) const {
    return to_string_view(bytes) == to_string_view(expected);
  }

  std::shared_ptr<std::byte> block;
  Data ordinary;
  Bytes bytes;
  Buffer buffer;
};

void check_mixed_reductions(Group& group, int round_count) {
  std::mt19937_64 random(group.size());
  for (int round = 0; round < round_count; ++round) {
    const DataType type = list_data_types()[random() % list_data_types().size()];
    const ReduceOp op = list_reductions(type)[random() % list_reductions(type).size()];
    const std::size_t block_count =
        (1 + random() % (round % 2 == 0 ? 400'000 : 30'000)) / size_of(type);
    const std::uint64_t shared = random() % 2 == 0 ? ~0ULL : random();
    const auto is_shared = [&](int buffer_index) {
      return (shared >> (3 * group.rank() + buffer_index) & 1) != 0;
    };
    std::vector<Data> inputs(static_cast<std::size_t>(group.size()));
    for (Data& input : inputs)
      input = generate_data(type, block_count * group.size(), random(), Values::moderate);
    const Data& local_input = inputs[group.rank()];
    const Data expected = reference_reduce(type, op, inputs, std::vector<double>(inputs.size(), 1));
    const CallOptions call{.async = round % 3 == 0};

    const TestBuffer input(group, is_shared(0), local_input, type);
    const TestBuffer output(group, is_shared(1), Data(local_input.size()), type);
    const TestBuffer part(group, is_shared(2), Data(local_input.size() / group.size()), type);
    group.reduce_scatter(input.buffer, part.buffer, op, call).wait();
    EXPECT_TRUE(part.equals(
        slice(ConstBytes(expected), group.rank() * part.bytes.size(), part.bytes.size())));
    group.all_reduce(input.buffer, output.buffer, op, call).wait();
    EXPECT_TRUE(output.equals(expected) && input.equals(local_input)) << "round " << round;
    group.all_reduce(input.buffer, op, call).wait();
    EXPECT_TRUE(input.equals(expected)) << "round " << round;

    std::ranges::fill(output.bytes, std::byte{0});
    group.all_gather(part.buffer, output.buffer, call).wait();
    EXPECT_TRUE(output.equals(expected)) << "round " << round;
    std::ranges::copy(local_input, input.bytes.begin());
    group.broadcast(input.buffer, round % group.size(), call).wait();
    EXPECT_TRUE(input.equals(inputs[round % group.size()])) << "round " << round;
  }
}

TEST(SharedBuffers, GiveTheSameResultsWhenMixedWithOrdinaryBuffers) {
  for (const int size : {1, 2, 3}) {
    run_ranks(size, TransportMode::shm, [](Group& group) { check_mixed_reductions(group, 16); });
  }
  run_ranks(2, TransportMode::tcp, [](Group& group) { check_mixed_reductions(group, 2); });
}

// Holds the input back until the collective reaches it, as a copy from a device would.
class LazyInput final : public Staging {
 public:
  LazyInput(Bytes input, ConstBytes contents) : input_(input), contents_(contents) {}

  [[nodiscard]] bool is_slow() const override { return true; }
  void before() override { std::ranges::fill(input_, std::byte{0x5a}); }
  void after() override {}
  void reach(ConstBytes bytes) override {
    if (std::less()(bytes.data(), input_.data()) ||
        !std::less()(bytes.data(), input_.data() + input_.size()))
      return;
    const auto offset = static_cast<std::size_t>(bytes.data() - input_.data());
    copy_bytes(input_.data() + offset, contents_.data() + offset, bytes.size());
  }

 private:
  Bytes input_;
  ConstBytes contents_;
};

TEST(SharedBuffers, AreNotReadBeforeSlowStagingFillsThem) {
  run_ranks(2, TransportMode::shm, [](Group& group) {
    constexpr DataType type = DataType::int32;
    const std::vector inputs{generate_data(type, 60'000, 1, Values::moderate),
                             generate_data(type, 60'000, 2, Values::moderate)};
    const Data expected = reference_reduce(type, ReduceOp::sum, inputs, std::vector<double>(2, 1));
    const TestBuffer input(group, /*shared=*/true, Data(expected.size()), type);
    const TestBuffer output(group, /*shared=*/true, Data(expected.size()), type);
    const TestBuffer block(group, /*shared=*/true, Data(expected.size() / 2), type);
    const CallOptions call{.staging =
                               std::make_shared<LazyInput>(input.bytes, inputs[group.rank()])};
    group.all_reduce(input.buffer, output.buffer, ReduceOp::sum, call);
    EXPECT_TRUE(output.equals(expected));
    group.reduce_scatter(input.buffer, block.buffer, ReduceOp::sum, call);
    EXPECT_TRUE(block.equals(
        slice(ConstBytes(expected), group.rank() * block.bytes.size(), block.bytes.size())));
  });
}

const Scenario zero_copy_scenario("zero_copy",
                                  [](Group& group) { check_mixed_reductions(group, 8); });

TEST(SharedBuffers, WorkBetweenProcesses) {
  for (const auto& exit : run_processes("zero_copy", 3, TransportMode::shm))
    EXPECT_FALSE(exit.has_failed());
}

TEST(SharedBuffers, AreReusedAndOutliveTheirGroup) {
  run_ranks(2, TransportMode::shm, [](Group& group) {
    auto first = group.allocate(MiB);
    auto second = group.allocate(MiB);
    const auto retained = group.allocate(MiB);
    const std::byte* start = first.get();
    first.reset();
    second.reset();
    EXPECT_EQ(group.allocate(2 * MiB).get(), start);
    {
      const Group closed = std::move(group);
    }
    std::fill_n(retained.get(), MiB, std::byte{7});
    EXPECT_EQ(retained.get()[MiB - 1], std::byte{7});
  });
}

TEST(SharedBuffers, ServeSeveralGroupsAtOnce) {
  run_ranks(2, TransportMode::shm, [](Group& group) {
    Group other = group.subgroup(std::vector{1, 0});
    run_threads(2, [&](int index) { check_mixed_reductions(index == 0 ? group : other, 8); });
  });
}

TEST(SharedBuffers, ThatDifferInSizeAreAMismatch) {
  run_ranks(2, TransportMode::shm, [](Group& group) {
    const TestBuffer data(group, /*shared=*/true, Data((1 + group.rank()) * MiB), DataType::uint8);
    expect_error(ErrorKind::mismatch, [&] { group.all_reduce(data.buffer); });
  });
}

TEST(SharedBuffers, AreNotWrittenAfterTheCallHasFailed) {
  run_ranks(3, TransportMode::shm, [](Group& group) {
    for (int round = 0; round < 12; ++round) {
      Group subgroup = group.subgroup(std::vector{0, 1, 2});
      const TestBuffer data(group, /*shared=*/true, Data(4 * MiB), DataType::uint8);
      std::jthread aborter = start_test_thread("aborter", [&] {
        std::this_thread::sleep_for(round * 300us);
        if (group.rank() == round % 3) subgroup.abort();
      });
      expect_error(ErrorKind::aborted, [&] {
        while (true) {
          subgroup.all_reduce(data.buffer, ReduceOp::max);
          EXPECT_TRUE(data.equals(Data(4 * MiB)));
        }
      });
      std::ranges::fill(data.bytes, std::byte(1 + group.rank()));
      aborter.join();
      group.barrier();
      EXPECT_TRUE(data.equals(Data(4 * MiB, std::byte(1 + group.rank()))));
    }
  });
}

// A slow rank receives the abort first, and then another rank's export handle and final chunk.
TEST(SharedBuffers, AnAbortDuringTheHandleExchangeIsNotAMismatch) {
  run_ranks(3, TransportMode::shm, [](Group& group) {
    const TestBuffer data(group, /*shared=*/true, Data(128 * KiB), DataType::uint8);
    for (int round = 0; round < 400; ++round) {
      Group subgroup = group.subgroup(std::vector{0, 1, 2});
      const Work work = subgroup.all_reduce(data.buffer, ReduceOp::max, async);
      if (group.rank() == 1) {
        for (int turn = 0; turn < round % 8; ++turn) std::this_thread::yield();
        subgroup.abort();
      }
      expect_error(ErrorKind::aborted, [&] {
        work.wait();
        subgroup.barrier();
      });
      group.barrier();
    }
  });
}

TEST(SharedBuffers, OfSizeZeroHaveDistinctAddressesAndAreReused) {
  const auto segment = os::SharedMemory::create(shm::Layout(2).size());
  auto memory =
      os::SparseMemory::open_companion(segment->get_name(), os::SparseMemory::Mode::create);
  ASSERT_TRUE(memory);
  const auto heap = std::make_shared<shm::Heap>(std::move(memory));
  auto empty_block = heap->allocate(0);
  const auto next_block = heap->allocate(MiB);
  const std::byte* address = empty_block.get();
  ASSERT_NE(address, nullptr);
  EXPECT_NE(address, next_block.get());
  empty_block.reset();
  EXPECT_TRUE(heap->find_offset({next_block.get(), MiB}).has_value());
  EXPECT_EQ(heap->allocate(1).get(), address);
}

// The importer is a second mapping, with a Control that reports a write in progress.
TEST(SharedBuffers, AreMadePrivateIfAStoppedImporterIsWriting) {
  const shm::Layout layout(2);
  const auto segment = os::SharedMemory::create(layout.size());
  auto memory =
      os::SparseMemory::open_companion(segment->get_name(), os::SparseMemory::Mode::create);
  ASSERT_TRUE(memory);
  const auto imported_memory =
      os::SparseMemory::open_companion(segment->get_name(), os::SparseMemory::Mode::attach);
  const auto heap = std::make_shared<shm::Heap>(std::move(memory));
  shm::LocalSegment local_segment(segment->data(), layout, 0);
  const auto link = local_segment.create_link(segment->data(), 1);
  shm::Control local_control{};
  shm::Control stopped{};
  std::vector<shm::ShmBufferExporter::Peer> peers(1);
  peers[0] = {os::SparseMemory::open_companion(segment->get_name(), os::SparseMemory::Mode::attach),
              &stopped, link.get()};
  shm::ShmBufferExporter exporter(heap, local_control, std::move(peers));

  auto block = heap->allocate(MiB);
  const Bytes buffer(block.get() + 8, MiB - 8);
  std::ranges::fill(buffer, std::byte{1});
  ASSERT_EQ(exporter.allows_writes(), os::SparseMemory::can_make_private);
  if (!exporter.allows_writes()) return;
  const auto handle = exporter.export_buffers(buffer, buffer).value_or(ExportHandle());
  ASSERT_TRUE(imported_memory->map() != nullptr && imported_memory->commit(MiB));
  std::byte* imported = imported_memory->map() + handle.output_offset;
  imported[0] = std::byte{2};
  EXPECT_EQ(buffer[0], std::byte{2});

  stopped.write_position = 300'000 + 1;
  exporter.revoke_export();
  std::fill_n(imported + 300'000, BufferExporter::max_write_bytes, std::byte{3});
  EXPECT_EQ(std::ranges::count(buffer, std::byte{1}), std::ssize(buffer) - 1);
  EXPECT_FALSE(exporter.export_buffers(buffer, buffer));
  block.reset();
  EXPECT_NE(heap->allocate(MiB).get(), buffer.data() - 8);
}

TEST(ThreadPools, ProcessEveryRangeOnce) {
  ThreadPool pool;
  pool.set_idle_core_count(3);
  std::vector<std::uint8_t> visit_counts(300'000);
  for (std::size_t size = 0, round = 0; size <= visit_counts.size(); size += 2999, ++round) {
    pool.parallel_for(size, [&](std::size_t offset, std::size_t part) {
      for (std::uint8_t& count : std::span(visit_counts).subspan(offset, part)) ++count;
    });
    ASSERT_EQ(std::ranges::count(visit_counts, 1), static_cast<std::ptrdiff_t>(size));
    std::ranges::fill(visit_counts, 0);
    if (round % 10 == 0) std::this_thread::sleep_for(1ms);  // Lets the workers sleep.
  }
}

TEST(ThreadPools, ParallelizeALargeCallOnOneRank) {
  run_ranks(1, TransportMode::shm, [](Group& group) {
    const Data input = generate_data(DataType::float32, 3'000'001, 1, Values::moderate);
    Data output(input.size());
    const ConstBuffer from(input.data(), 3'000'001, DataType::float32);
    const Buffer to(output.data(), from.count, from.type);
    group.all_reduce(from, to, {ReduceOp::premultiplied_sum, 0.3});
    EXPECT_TRUE(output == reference_reduce(from.type, ReduceOp::premultiplied_sum, {input}, {0.3}));
    group.all_gather(from, to);
    EXPECT_TRUE(output == input);
  });
}

}  // namespace
}  // namespace unisono::testing
