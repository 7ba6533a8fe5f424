// Measures the CPU's memory bound, then its matrix products beside it.
//
//   cpu_sweep FORMAT,... ROWS,... [OUTPUTS INPUTS [INSTRUCTION_SET]]
//
// Each product is a parallel region of its own, and the matrices together are far larger than the caches.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <sstream>

#include "backends/cpu/gemm.h"
#include "base/machine.h"

namespace sluice::cpu {
namespace {

constexpr int64_t kBytesForEachThread = 128 << 20;

template <typename Body>
double least_seconds(const Body& body) {
  double least = 1e9;
  for (int run = 0; run < 5; ++run) {
    const auto start = std::chrono::steady_clock::now();
    body();
    least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return least;
}

// Bytes a second when every thread reads a word of each cache line, in the best number of streams.
double memory_bound(ThreadPool& pool) {
  constexpr int64_t kBytes = 2 * kBytesForEachThread;
  const Reservation memory(pool.threads() * kBytes);
  pool.run(pool.threads(), [&](int task, int /*thread*/) { memset(memory.data() + task * kBytes, 1, kBytes); });
  double best = 0;
  for (const int64_t streams : {1, 2, 4, 8}) {
    const int64_t length = kBytes / streams - 17 * kCacheLineBytes;  // so that streams fall into different cache sets
    for (const int64_t lead : {0, 1024}) {
      const auto scan = [&](int task, int /*thread*/) {
        const std::byte* start = memory.data() + task * kBytes;
        for (const std::byte* line = start; line < start + length; line += kCacheLineBytes) {
          for (const std::byte* at = line; at < line + streams * length; at += length) {
            if (lead > 0) __builtin_prefetch(at + lead, 0, 2);
            static_cast<void>(*reinterpret_cast<const volatile int64_t*>(at));
          }
        }
      };
      const double seconds = least_seconds([&] { pool.run(pool.threads(), scan); });
      best = std::max(best, static_cast<double>(pool.threads() * streams * length) / seconds);
    }
  }
  return best;
}

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

void sweep(const Kernels& kernels, Team& team, const Matrix& matrix, const std::vector<std::string>& heights) {
  Weights weights;
  std::vector<const PackedMatrix*> copies;
  std::deque<Matrix> sources;
  while (weights.bytes() < team.pool().threads() * kBytesForEachThread) {
    sources.push_back(matrix);
    sources.back().name += std::to_string(sources.size());
    copies.push_back(weights.add(sources.back()));
  }
  weights.load(team.pool());
  Gemm gemm(kernels, resolve_precision(Device::cpu, {}), team, 1);
  printf("%-10s", name_of(matrix.format).data());
  for (const std::string& height : heights) {
    const int64_t rows = std::stoi(height);
    std::vector<float> x(rows * matrix.cols);
    for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(random_bits(1, i) % 1000) / 500 - 1;
    const Reservation y(4 * rows * matrix.rows);
    const int64_t count = ceil_div(std::ssize(copies), ceil_div(rows, 16));
    const double seconds = least_seconds([&] {
      for (int64_t i = 0; i < count; ++i) {
        std::rotate(copies.begin(), copies.begin() + 1, copies.end());
        gemm.add({x.data(), static_cast<int>(rows)},
                 {.weight = copies[0], .y = reinterpret_cast<float*>(y.data()), .stride = matrix.rows});
        gemm.run();
      }
    });
    const double rate = 1e-9 * static_cast<double>(count) / seconds;
    printf(" | %s: %5.1f GB/s %5.0f GOP/s", height.c_str(), rate * static_cast<double>(copies[0]->bytes()),
           rate * static_cast<double>(2 * rows * matrix.rows * matrix.cols));
  }
  printf("\n");
}

}  // namespace
}  // namespace sluice::cpu

int main(int argc, char** argv) {
  using namespace sluice;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const int outputs = argc > 4 ? std::stoi(arguments[2]) : 4096;
  const int inputs = argc > 4 ? std::stoi(arguments[3]) : 1024;
  cpu::InstructionSet set = cpu::instruction_sets().back();
  for (const cpu::InstructionSet other : cpu::instruction_sets()) {
    if (argc > 5 && name_of(other) == arguments[4]) set = other;
  }
  cpu::Team team(inspect_machine().cores, cpu::Gemm::scratch_bytes(inputs));
  printf("%s, %d threads: memory bound %.1f GB/s\n", name_of(set).data(), team.pool().threads(),
         cpu::memory_bound(team.pool()) * 1e-9);
  if (argc < 3) return 0;
  for (const std::string& name : cpu::split(arguments[0])) {
    const auto* found = std::ranges::find(kWeightFormatNames, name);
    if (found == kWeightFormatNames.end()) return fprintf(stderr, "%s is not a weight format\n", name.c_str());
    const auto format = static_cast<WeightFormat>(found - kWeightFormatNames.begin());
    cpu::sweep(*kernels_for(set), team, synthetic_matrix("matrix", format, outputs, inputs, 1),
               cpu::split(arguments[1]));
  }
}
