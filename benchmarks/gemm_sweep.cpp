// Times every candidate tiling of some GEMMs beside the chooser's estimate, as CSV. The cost model in gemm_costs.cpp
// is fitted to this. Each line of standard input is a problem:
//
//   FORMAT[*fp8] OUT_FEATURES IN_FEATURES ROWS store|swiglu|residual [EXPERTS_REACHED]
//
// Launches overlap and rotate through more weights than L2 holds, as in a model. `error` is the relative distance of a
// tiling's results from the first tiling's.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <sstream>
#include <thread>

#include "backends/cuda/device/device.h"
#include "backends/cuda/device/handles.h"
#include "backends/cuda/plan/gemm_costs.h"
#include "backends/cuda/plan/memory.h"
#include "base/error.h"

using namespace sluice;
using namespace sluice::cuda;

namespace {

constexpr int kLaunches = 12;
constexpr int64_t kPoolBytes = int64_t{12} << 30;

template <typename T>
T* to_device(Bump& pool, const std::vector<T>& values) {
  T* target = pool.take<T>(values.size());
  check(cudaMemcpy(target, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice), "setting up");
  return target;
}

PackedMatrix random_weights(Bump& pool, WeightFormat format, int rows, int cols) {
  PackJob job{.target = {.packing = packing_of(MatrixView{.format = format, .cols = cols, .group_cols = 128}),
                         .strips = rows / kStripRows,
                         .k_tiles = cols / kTileCols},
              .source_count = 1};
  job.target.tiles = pool.take<std::byte>(job.target.bytes());
  job.target.row_scales = pool.take<float>(rows);
  job.sources[0] = synthetic_matrix("sweep", format, rows, cols, 0.01F);
  if (pool.size() > kPoolBytes) fail("the problem is too large");
  pack(job, 0, job.target.strips, nullptr);
  return job.target;
}

std::vector<Bf16> sample_of(const Gemm& gemm) {
  constexpr int64_t kMost = 1 << 19;
  const int64_t size = int64_t{gemm.rows} * gemm.segments[0].width, count = std::min(size, kMost);
  std::vector<Bf16> values(count);
  std::byte* start = gemm.segments[0].output + 2 * (size - count);
  check(cudaMemcpy(values.data(), start, 2 * count, cudaMemcpyDeviceToHost), "checking");
  check(cudaMemset(start, 0, 2 * count), "checking");
  check(cudaDeviceSynchronize(), "checking");
  return values;
}

double distance(const std::vector<Bf16>& got, const std::vector<Bf16>& want) {
  double errors = 0, squares = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    const double value = from_bf16(want[i]), error = from_bf16(got[i]) - value;
    errors += error * error, squares += value * value;
  }
  return std::sqrt(errors / squares);
}

void sweep(const Gpu& gpu, std::byte* memory, const std::string& line) {
  std::string format_name, ending;
  int features = 0, width = 0, rows = 0, experts = 0;
  std::istringstream(line) >> format_name >> features >> width >> rows >> ending >> experts;
  const auto format = static_cast<WeightFormat>(
      std::ranges::find(kWeightFormatNames, format_name.substr(0, format_name.find('*'))) - kWeightFormatNames.begin());

  Bump pool(memory);
  const int copies = std::clamp<int64_t>(
      (int64_t{3} << 30) / (int64_t{features} * width * code_bits(format) * std::max(experts, 1)), 1, kLaunches);
  std::vector<PackedMatrix> weights;
  for (int i = 0; i < copies; ++i) {
    weights.push_back(random_weights(pool, format, features * std::max(experts, 1), width));
    weights.back().strips = features / kStripRows;
    weights.back().count = std::max(experts, 1);
  }

  GemmProblem problem{.segments = {weights.front()}, .rows = rows, .fp8 = format_name.ends_with("*fp8")};
  Gemm gemm{.count = to_device<int>(pool, {rows}), .swiglu = ending == "swiglu"};
  gemm.input =
      reinterpret_cast<Bf16*>(random_weights(pool, WeightFormat::bf16, round_up(rows, kStripRows), width).tiles);
  if (problem.fp8) {
    const RoundInputs job{gemm.input, rows, width, pool.take<std::byte>(int64_t{rows} * width), pool.take<float>(rows)};
    launch(job, {.stamp = pool.take<uint64_t>(1)});
    gemm.input = reinterpret_cast<Bf16*>(job.output);
    gemm.input_scales = job.scales;
  }
  const int outputs = gemm.swiglu ? features / 2 : features;
  const auto activations = [&] { return pool.take<Bf16>(int64_t{rows} * outputs); };
  gemm.segments[0] = {.output = reinterpret_cast<std::byte*>(activations()), .width = outputs, .stride = outputs};
  const Staging norm{activations(),
                     weights.front().row_scales,
                     to_device(pool, std::vector<double>(int64_t{rows} * 16)),
                     rows <= 128 ? 16 : 1,
                     1,
                     1};
  problem.residual = ending == "residual";
  if (problem.residual)
    gemm.residual =
        reinterpret_cast<Bf16*>(random_weights(pool, WeightFormat::bf16, round_up(rows, kStripRows), outputs).tiles);
  (gemm.residual ? gemm.output_norm : gemm.input_norm) = norm;
  gemm.split_sums = pool.take<std::byte>(split_sum_bytes(gpu));
  gemm.parts = reinterpret_cast<float*>(gemm.split_sums + mma_sum_bytes(gpu));
  check(cudaMemset(gemm.split_sums, kNoSum & 0xFF, split_sum_bytes(gpu)), "setting up");
  if (experts > 0) {
    problem.group_tokens = expert_group_tokens(gpu, rows / 9, 8.0 / 9 * rows / experts, problem.fp8);
    problem.gathers = gemm.swiglu;
    std::vector<TokenGroup> groups;
    for (int expert = 0; expert < experts; ++expert) {
      // The first is shared, and has a ninth of the rows.
      const auto start = [&](int64_t i) {
        return i == 0 ? 0 : static_cast<int>(rows / 9 + (rows - rows / 9) * (i - 1) / (experts - 1));
      };
      const int end = start(expert + 1);
      for (int first = start(expert); first < end; first += problem.group_tokens) {
        const int count = std::min(problem.group_tokens, end - first);
        groups.push_back({expert, first, count, count <= kMostPackedInputs ? 0 : first});
      }
    }
    problem.groups = groups.size();
    groups.resize(rows);
    gemm.groups = to_device(pool, groups);
    std::vector<int> scattered(rows);
    for (int i = 0; i < rows; ++i) scattered[i] = static_cast<int>(random_bits(0, i) % (rows / 9));
    if (gemm.swiglu) gemm.gather = to_device(pool, scattered);
    gemm.packs_inputs = gemm.swiglu && rows / 9 <= kMostPackedRows;
    gemm.count = to_device<int>(pool, {problem.groups});
    gemm.just_routed = gemm.swiglu;
  }
  unsigned* turns = pool.take<unsigned>(2 * kLaunches);
  uint64_t* stamps = pool.take<uint64_t>(kLaunches);
  check(cudaDeviceSynchronize(), "setting up");

  const Stream stream = make_stream();
  const double best = estimated_seconds(gpu, problem, choose_tiling(gpu, problem));
  std::vector<Bf16> expected;
  for (const GemmTiling& tiling : candidate_tilings(gpu, problem)) {
    const double estimate = estimated_seconds(gpu, problem, tiling);
    if (!expected.empty() && estimate > best * (best < 1e-4 ? 1.35 : 1.1)) continue;

    const int launches = best < 1e-4 ? kLaunches : 4;
    // Long launches would otherwise slow each other through the power limit.
    if (best > 2e-4) std::this_thread::sleep_for(std::chrono::duration<double>(20 * best));
    std::vector<Gemm> chain(launches, gemm);
    for (int i = 0; i < launches; ++i) {
      problem.segments = {weights[i % copies]};
      apply_tiling(chain[i], problem, tiling);

      if (i > 0 && tiling.wgmma && experts == 0 && rows <= std::min(tiling.tokens, 128))
        chain[i - 1].next = prefetch_of(gpu, problem, tiling.blocks());
      chain[i].next_turn = turns + 2 * i;
      chain[i].arrivals = turns + 2 * i + 1;
      if (i > 0 && !gemm.just_routed && !tiling.wgmma) chain[i].turn = chain[i - 1].next_turn;
      keep_apart(gpu, chain[i], i > 0 ? &chain[i - 1] : nullptr);
    }
    const Graph graph = capture(stream.get(), [&] {
      check(cudaMemsetAsync(turns, 0, 2 * kLaunches * sizeof(unsigned), stream.get()), "timing");
      for (int i = 0; i < launches; ++i)
        launch(chain[i], {.stream = stream.get(), .overlap = gpu.hopper, .stamp = stamps + i});
    });
    uint64_t times[kLaunches];
    for (int repeat = 0; repeat < 2; ++repeat) check(cudaGraphLaunch(graph.get(), stream.get()), "timing");
    check(cudaStreamSynchronize(stream.get()), "timing");
    check(cudaMemcpy(times, stamps, sizeof times, cudaMemcpyDeviceToHost), "timing");
    const std::vector<Bf16> results = sample_of(chain.back());
    if (expected.empty()) expected = results;
    std::printf("%s,%d,%d,%d,%s,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%.2f,%.2f,%.4f\n", format_name.c_str(), features, width,
                rows, ending.c_str(), problem.groups, tiling.wgmma, tiling.tokens, tiling.warp_strips,
                tiling.strip_warps(), tiling.splits, tiling.stage_tiles, tiling.stages, tiling.paired, tiling.joined,
                estimate * 1e6, (times[launches - 1] - times[1]) * 1e-3 / (launches - 2), distance(results, expected));
    std::fflush(stdout);
  }
}

}  // namespace

int main() try {
  const Gpu gpu = open_card().gpu;
  const auto memory = allocate_device<std::byte>(kPoolBytes);
  std::puts(
      "format,out,in,rows,ending,groups,wgmma,tokens,warp_strips,strip_warps,splits,stage_tiles,stages,paired,joined,"
      "estimate_us,us,error");
  for (std::string line; std::getline(std::cin, line);) sweep(gpu, memory.get(), line);
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
