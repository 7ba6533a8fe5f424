#include "backends/cuda/kernels/experts/dealer.cuh"
#include "backends/cuda/kernels/experts/feeder.cuh"
#include "backends/cuda/kernels/experts/multiplier.cuh"
#include "backends/cuda/kernels/launch.cuh"

// A mixture of experts for a few rows, on Hopper. Resident blocks draw tickets for the items of all phases, in order,
// so weights stream without a break and no block is left with a long tail. An item waits only for its own inputs. Every
// block groups the rows by expert for itself, which is quicker than telling the others.
//
// One warp draws the tickets and streams weights, one brings the inputs, eight multiply and route, and one publishes
// what they store. A stage holds a Brief, a padded row of inputs for each token, then [strip][tile] weights.
namespace sluice::cuda {
namespace {

using namespace experts;

// Memory is idle until the rows are routed. If many experts will be chosen, it fills L2 with some, at its own pace.
// They lie apart, so that memory has other items to serve while they are multiplied.
[[maybe_unused]] __device__ __forceinline__ void forecast(const Experts& job, const CUtensorMap& map) {
  constexpr int kSpacing = 3, kDelayStages = 2;  // the launch before is still loading
  const Phase& phase = job.phases[Phase::kUp];
  const long long start = clock64();
  for (int stage = 0; stage < job.forecast_stages; ++stage) {
    while (clock64() - start < (kDelayStages + stage) * job.stage_cycles) __nanosleep(50);
    const int run = blockIdx.x % phase.runs, expert = blockIdx.x / phase.runs * kSpacing;
    if (expert < job.held && is_elected()) prefetch_box(map, {stage * phase.stage_tiles, run * kWarps, expert});
  }
}

// With more rows than warps, each block routes some for all. Publishing hidden rows waits for their stores to land,
// which takes as long as several stages.
template <int kPerLane>
__device__ __forceinline__ void publish(Block block, Barrier done, uint64_t* stamp) {
  bool routes = block.rows > kWarps && blockIdx.x < block.rows;
  for (;; block.tasks.advance()) {
    const Task task = block.await_task();
    if (task.phase != Phase::kRouter && std::exchange(routes, false)) {
      await_predecessor(stamp);
#pragma unroll 1
      for (int row = blockIdx.x; row < block.rows; row += gridDim.x) {
        const uint32_t choice = choose<kPerLane>(block.job, row);
        if (lane_index() < kMaxChoices) __stcg(block.job.published + row * kMaxChoices + lane_index(), choice);
      }
    }
    block.tasks.await_full(1);
    if (task.phase == Task::kEnd) break;
    block.tasks.free().arrive();
    if (task.is_up() && lane_index() == 0) count_up(block.finished(task.group));
  }
  if (lane_index() == 0) done.arrive();
}

// So few registers leave room for a GEMM's block on the same multiprocessor, and for Combine's.
template <int kPerLane, int kRows>
__global__ void __maxnreg__(kPerLane > 8 || kRows > Experts::kOverlappedRows ? 96 : 64)
    experts_kernel(const __grid_constant__ Experts job, const __grid_constant__ Maps maps, uint64_t* stamp) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Tables<kRows>& tables = tables_of<kRows>();
  const int warp = warp_index();
  const Block block{job, Ring(shared_address(tables.tasks), shared_address(tables.task_barriers), kTasks, sizeof(Task)),
                    Ring(shared_address(&tables) + Experts::table_bytes(kRows), shared_address(tables.stage_barriers),
                         job.stages, job.stage_bytes),
                    __ldcg(job.rows)};
  touch_arguments(job, shared_address(tables.choices));
  if (warp < Phase::kCount && is_elected()) {
    if (job.phases[warp].runs > 0) prefetch_map(maps.weights[warp]);
    tables.phases[warp] = job.phases[warp];
  }
  if (warp == 0) Scores<kPerLane>::prepare(job);
  for (int i = threadIdx.x; i < sizeof tables.tallies / 16; i += kThreads)
    reinterpret_cast<uint4*>(&tables.tallies)[i] = {};
  if (threadIdx.x == 0) Barrier{shared_address(&tables.done)}.initialise(1);
  if (threadIdx.x == 32) Barrier{shared_address(&tables.chosen)}.initialise(32 * kWarps);
  // Every lane that reads or writes arrives, since racecheck follows only a thread's own arrival.
  block.tasks.prepare(32 * (kWarps + 2), 1, kWarps);
  block.stages.initialise(32 * kWarps, 1, 64);

  if (warp < kWarps) {
    Multiplier<kPerLane, kRows>(block, warp).run(stamp);
  } else if (warp == kWarps) {
    Dealer<kPerLane, kRows>(block, maps).run();
  } else if (warp == kWarps + 1) {
    Feeder<kRows>(block).run(stamp);
  } else if (warp == kWarps + 2) {
    publish<kPerLane>(block, {shared_address(&tables.done)}, stamp);
  } else {
    forecast(job, maps.weights[Phase::kUp]);
  }
#endif
}

}  // namespace

void launch(const Experts& job, const Queue& queue) {
  Maps maps{};
  for (int i = 0; i < Phase::kCount; ++i) {
    const Phase& phase = job.phases[i];
    if (phase.runs > 0) maps.weights[i] = map_weights(phase.weights, phase.stage_tiles, phase.item_strips);
  }
  dispatch<8, 16>(job.experts <= 256 ? 8 : 16, [&](auto per_lane) {
    dispatch<Experts::kOverlappedRows, Experts::kMostRows>(job.table_rows, [&](auto rows) {
      enqueue<experts_kernel<per_lane.value, rows.value>>(queue, {dim3(job.blocks), kThreads, job.shared_bytes}, job,
                                                          maps);
    });
  });
}

}  // namespace sluice::cuda
