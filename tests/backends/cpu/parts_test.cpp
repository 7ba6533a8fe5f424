#include <gtest/gtest.h>

#include <cmath>
#include <ctime>
#include <map>

#include "backends/cpu/backend.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/thread_pool.h"
#include "base/machine.h"
#include "support/scratch_folder.h"

namespace sluice::cpu {
namespace {

Machine machine_with(std::map<std::string, std::string> files) {
  const test::ScratchFolder root;
  files["proc/meminfo"] = "MemTotal:       1000 kB\nMemFree:         100 kB\nMemAvailable:    800 kB\n";
  for (const auto& [path, text] : files) {
    std::filesystem::create_directories((root.path() / path).parent_path());
    root.write(path, text);
  }
  return inspect_machine(root.path());
}

TEST(Machine, WithoutLimitsHasAllThatIsAvailable) {
  const Machine machine = machine_with({{"proc/self/cgroup", "0::/\n"},
                                        {"sys/fs/cgroup/cpu.max", "max 100000\n"},
                                        {"sys/fs/cgroup/memory.max", "max\n"}});
  EXPECT_EQ(machine.cores, machine_with({}).cores);
  EXPECT_EQ(machine.total_bytes, 1024000);
  EXPECT_EQ(machine.free_bytes, 819200);
}

TEST(Machine, ObeysAnAncestorInCgroupV2) {
  const Machine machine = machine_with({{"proc/self/cgroup", "0::/pod/app\n"},
                                        {"sys/fs/cgroup/pod/cpu.max", "150000 100000\n"},
                                        {"sys/fs/cgroup/pod/memory.max", "5000\n"},
                                        {"sys/fs/cgroup/pod/memory.current", "4000\n"},
                                        {"sys/fs/cgroup/pod/memory.stat", "inactive_file 300\nactive_file 20\n"},
                                        {"sys/fs/cgroup/pod/app/memory.max", "max\n"}});
  EXPECT_EQ(machine.cores, 1);
  EXPECT_EQ(machine.total_bytes, 5000);
  EXPECT_EQ(machine.free_bytes, 1320);
}

// In a container the mount starts at its own cgroup, whatever path /proc gives.
TEST(Machine, ObeysAContainerInCgroupV1) {
  const Machine machine =
      machine_with({{"proc/self/cgroup", "4:memory:/docker/a\n3:cpuset:/\n2:cpu,cpuacct:/docker/a\n"},
                    {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n"},
                    {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"},
                    {"sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n"},
                    {"sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"}});
  EXPECT_EQ(machine.cores, 1);
  EXPECT_EQ(machine.free_bytes, 4000);
}

TEST(ThreadPool, RunsEveryTaskOnce) {
  ThreadPool pool(5);
  for (int region = 0; region < 5000; ++region) {
    std::vector<int> runs(random_bits(1, region) % 40);
    pool.run(static_cast<int>(runs.size()), [&](int task, int /*thread*/) { ++runs[task]; });
    ASSERT_EQ(runs, std::vector<int>(runs.size(), 1));
  }
}

TEST(ThreadPool, OthersTakeTheShareOfAStalledThread) {
  constexpr int kTasks = 100;
  ThreadPool pool(2);
  std::atomic<int> started = 0;
  int seen_by_stalled = 0;
  pool.run(kTasks, [&](int /*task*/, int /*thread*/) {
    if (started++ > 0) return;
    for (int waits = 0; started < kTasks && waits < 10000; ++waits)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    seen_by_stalled = started;
  });
  EXPECT_EQ(seen_by_stalled, kTasks);
}

TEST(ThreadPool, SleepsWhenIdle) {
  ThreadPool pool(3);
  pool.run(3, [](int, int) {});
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 50);
}

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> all;
  for (const InstructionSet set : instruction_sets()) all.push_back(kernels_for(set));
  return all;
}

TEST(Kernels, ExponentialsAreAccurateDownToZero) {
  std::vector<float> x(1 << 14);
  for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(i) / static_cast<float>(x.size()) * 160 - 80;
  x[0] = -INFINITY;
  std::vector<float> y(x.size());
  for (const Kernels* kernels : runnable_kernels()) {
    kernels->exponentiate(x.data(), 0, 1, static_cast<int>(x.size()), y.data());
    for (size_t i = 0; i < x.size(); ++i) {
      ASSERT_NEAR(y[i], std::exp(double{x[i]}), 3e-7 * y[i]) << kernels->name << " at " << x[i];
    }
  }
}

TEST(Kernels, ActivationsAreAccurateFarFromZeroAndStayWithinTheirRow) {
  const std::pair<Activation, double (*)(double)> functions[]{
      {Activation::silu, [](double x) { return x / (1 + std::exp(-x)); }},
      {Activation::gelu, [](double x) { return x / 2 * std::erfc(-x / std::sqrt(2.0)); }},
      {Activation::gelu_tanh,
       [](double x) { return x / 2 * (1 + std::tanh(0.7978845608 * (x + 0.044715 * x * x * x))); }},
      {Activation::tanh, [](double x) { return std::tanh(x); }}};
  std::vector<float> x(4003);
  for (int i = 0; i < std::ssize(x); ++i) x[i] = std::pow(static_cast<float>(i - 2001) / 200, 3.0F);
  for (const Kernels* kernels : runnable_kernels()) {
    for (const auto& [activation, exact] : functions) {
      std::vector<float> y(x.size() + 1, 7);
      kernels->activate({activation, x.data(), nullptr, y.data(), static_cast<int>(x.size())});
      for (size_t i = 0; i < x.size(); ++i) {
        ASSERT_NEAR(y[i], exact(x[i]), 5e-7 * (1 + std::abs(y[i]))) << kernels->name << " at " << x[i];
      }
      EXPECT_EQ(y.back(), 7);
    }
  }
}

TEST(Kernels, HalvesRoundToEvenAndSaturate) {
  std::vector<float> x{1e9F, -INFINITY};
  std::vector<uint16_t> expected{0x7BFF, 0xFBFF};
  for (uint16_t bits = 0; bits < 0x7BFF; ++bits) {
    x.insert(x.end(), {-from_f16(bits), (from_f16(bits) + from_f16(bits + 1)) / 2});
    expected.insert(expected.end(), {static_cast<uint16_t>(bits | 0x8000), static_cast<uint16_t>(bits + bits % 2)});
  }
  for (const Kernels* kernels : runnable_kernels()) {
    std::vector<uint16_t> y(x.size());
    kernels->to_f16(x.data(), static_cast<int>(x.size()), y.data());
    EXPECT_TRUE(y == expected) << kernels->name;
  }
}

}  // namespace
}  // namespace sluice::cpu
