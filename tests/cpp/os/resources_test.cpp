// CPU quotas, deadline arithmetic, weak pointer lists and trace file locking.
#include <fstream>

#include "../../bindings/python/weak_list.hpp"
#include "bootstrap/cpu_limits.hpp"
#include "diagnostics/trace.hpp"
#include "os/cpu_topology.hpp"
#include "os/file.hpp"
#include "os/system.hpp"
#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

TEST(CpuTopology, GivesTheNodeOfEachGpuInPciOrder) {
  if (os::get_environment_variable("CUDA_VISIBLE_DEVICES")) GTEST_SKIP() << "GPUs are filtered";
  const TemporaryDirectory root;
  for (const auto& [address, node] : {std::pair{"b", 1}, {"a", 3}, {"c", -1}}) {
    std::filesystem::create_directories(root.path / "proc/driver/nvidia/gpus" / address);
    std::filesystem::create_directories(root.path / "sys/bus/pci/devices" / address);
    std::ofstream(root.path / "sys/bus/pci/devices" / address / "numa_node") << node << '\n';
  }
  EXPECT_EQ(os::read_gpu_nodes(root.path), (std::vector{3, 1, 0}));
}

class CpuQuotas : public ::testing::Test {
 protected:
  void write_file(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_.path / path).parent_path());
    std::ofstream(root_.path / path, std::ios::binary) << text << '\n';
  }

  [[nodiscard]] std::vector<std::int64_t> read_millicores() const {
    std::vector<std::int64_t> millicores;
    for (const auto& quota : os::read_cpu_quotas(root_.path))
      millicores.push_back(quota.millicores);
    return millicores;
  }

 private:
  TemporaryDirectory root_;
};

TEST_F(CpuQuotas, OfAllAncestorsAreReadFromCgroupV2) {
  EXPECT_THAT(read_millicores(), ::testing::IsEmpty());
  write_file("proc/self/cgroup", "0::/pod/container/task");
  write_file("proc/self/mountinfo", "30 20 0:26 / /my\\040groups rw shared:4 - cgroup2 none rw");
  write_file("my groups/pod/cpu.max", "250000 100000");
  write_file("my groups/pod/container/cpu.max", "max 100000");
  write_file("my groups/pod/container/task/cpu.max", "400000 50000");
  EXPECT_THAT(read_millicores(), ::testing::ElementsAre(2500, 8000));
  write_file("proc/self/cgroup", "0::/../outside");
  write_file("my groups/cpu.max", "100000 100000");
  EXPECT_THAT(read_millicores(), ::testing::IsEmpty());
}

TEST_F(CpuQuotas, AreReadRelativeToTheMountRootFromCgroupV1) {
  write_file("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/1f/job\n0::/");
  write_file("proc/self/mountinfo",
             "31 20 0:27 / /sys/cpuset rw - cgroup cgroup rw,cpuset\n"
             "32 20 0:28 /docker/1f /sys/cpu rw - cgroup cgroup rw,cpu,cpuacct");
  write_file("sys/cpu/cpu.cfs_quota_us", "50000");
  write_file("sys/cpu/cpu.cfs_period_us", "100000");
  write_file("sys/cpu/job/cpu.cfs_quota_us", "-1");
  write_file("sys/cpu/job/cpu.cfs_period_us", "100000");
  EXPECT_THAT(read_millicores(), ::testing::ElementsAre(500));
}

TEST(CoresPerRank, DividesEachQuotaAmongTheRanksInItsCgroup) {
  const auto make_limits = [](std::vector<os::CpuQuota> quotas) {
    return CpuLimits{{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, std::move(quotas)};
  };
  const auto get_cores = [](const CpuLimits& local, const CpuLimits& remote) {
    return get_cores_per_rank(local, {local, remote});
  };
  EXPECT_EQ(get_cores(make_limits({}), make_limits({{1, 1000}})), 6);
  EXPECT_EQ(get_cores(make_limits({{1, 4000}}), make_limits({{1, 4000}})), 2);
  EXPECT_EQ(get_cores(make_limits({{1, 4000}}), make_limits({{2, 4000}})), 4);
  EXPECT_EQ(get_cores(make_limits({{1, 6000}, {2, 4000}}), make_limits({{1, 6000}, {3, 4000}})), 3);
  EXPECT_EQ(get_cores(make_limits({{1, 1500}}), make_limits({{1, 1500}})), 0);
  EXPECT_EQ(get_cores({{0}, {{1, 8000}}}, make_limits({})), 1);
}

TEST(Deadlines, SaturateInsteadOfOverflowing) {
  const Instant distant = deadline_after(Millis::max(), deadline_after(Millis::max()));
  EXPECT_GT(deadline_after(Millis::max(), distant), distant);
  EXPECT_EQ(deadline_after(1s, Instant::max()), Instant::max());
  EXPECT_EQ(time_until(deadline_after(-Millis(std::chrono::hours(24 * 365 * 400)))), 0ms);
}

TEST(WeakList, ChecksAConstantNumberOfElementsPerAppend) {
  struct CountingPointer {
    int* check_count;
    bool is_expired;
    [[nodiscard]] bool expired() const { return ++*check_count > 0 && is_expired; }
  };
  constexpr int append_count = 10'000;
  for (const int live_count : {0, 1023, append_count}) {
    int check_count = 0;
    std::vector<CountingPointer> list;
    for (int index = 0; index < append_count; ++index)
      append_weak_pointer(list, CountingPointer{&check_count, index >= live_count});
    EXPECT_LE(check_count, 3 * append_count);
    EXPECT_LE(std::ssize(list), 4 * live_count + 1);
  }
}

TEST(TraceFile, IsWrittenInTheBackgroundOnceItsLockIsReleased) {
  const TemporaryDirectory directory;
  FlightRecorder recorder;
  recorder.set_trace_sink(open_trace(directory.path.string(), 1, 0));
  os::SharedFile file(directory.path / "unisono-0000000000000001.json");
  ASSERT_TRUE(wait_until([&] { return file.try_lock(); }));
  const auto initial_size = file.size();
  Operation operation(Operation::Type::collective, nullptr);
  recorder.record_end(0, operation);
  recorder.advance_to(deadline_after(1s));
  file.unlock();
  EXPECT_TRUE(wait_until([&] { return file.size() > initial_size; }));
}

}  // namespace
}  // namespace unisono::testing
