#include <utility>

#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/scores.cuh"

// A warp chooses one row's experts and appends the row to their lists. The last block to finish cuts the lists into
// groups. The order within a list varies from run to run, and changes no result.
namespace sluice::cuda {
namespace {

constexpr int kThreads = kMaxExperts;
constexpr int kWarps = kThreads / 32;

// Publishes the warp's writes. True in the last of `warps` to do so, which then sees the others' and has zeroed
// `counter`.
__device__ __forceinline__ bool warp_arrives_last(unsigned* counter, int warps) {
  __syncwarp();
  unsigned earlier = 0;
  if (lane_index() == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(warps - 1)
                 : "memory");
  }
  __syncwarp();
  return __shfl_sync(kAllLanes, earlier, 0) == warps - 1;
}

// The sums over all earlier threads.
__device__ __forceinline__ int2 exclusive_scan(int2 value, int2 (&warp_totals)[kWarps]) {
  int2 sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int x = __shfl_up_sync(kAllLanes, sum.x, distance), y = __shfl_up_sync(kAllLanes, sum.y, distance);
    if (lane_index() >= distance) sum = {sum.x + x, sum.y + y};
  }
  if (lane_index() == 31) warp_totals[threadIdx.x / 32] = sum;
  __syncthreads();
  const int2 earlier = lane_index() < threadIdx.x / 32 ? warp_totals[lane_index()] : int2{};
  return {sum.x - value.x + __reduce_add_sync(kAllLanes, earlier.x),
          sum.y - value.y + __reduce_add_sync(kAllLanes, earlier.y)};
}

// With a single row each choice is a group, and there is nothing to count.
__device__ __forceinline__ void list_one_row(const Route& route, const Choice& choice) {
  const int lane = lane_index(), place = lane < route.top_k ? lane + route.shared : 0;
  if (lane < route.choices()) route.chosen[lane] = choice, route.starts[choice.expert] = place;
  if (lane < route.top_k + route.shared_grouped) route.token_groups[lane] = {choice.expert, place, 1, 0};
  if (lane == 0) *route.group_count = route.top_k + route.shared_grouped;
}

template <int kPerLane>
__global__ void __maxnreg__(56) route_kernel(const __grid_constant__ Route route, uint64_t* stamp) {
  // A lone block keeps its counters, and the start of each list, to itself.
  __shared__ unsigned own_counters[kMaxExperts];
  __shared__ uint8_t first_rows[kMaxExperts][kMostPackedInputs];
  __shared__ int2 warp_totals[kWarps];
  const int rows = __ldcg(&route.step.counts->rows), lane = lane_index();
  const int per_row = route.choices();
  const bool alone = gridDim.x == 1, one_row = route.rows == 1 && route.held == route.experts;
  admit_successor();
  if (threadIdx.x < 32) Scores<kPerLane>::prepare(route);
  own_counters[threadIdx.x] = 0;
  __syncthreads();
  await_predecessor(stamp);

  const int first_row = blockIdx.x * kWarps + warp_index(), row_step = gridDim.x * kWarps;
  Scores<kPerLane> next;
  if (first_row < rows) next.load(route, first_row);
  for (int row = first_row; row < rows; row += row_step) {
    const Scores<kPerLane> scores = next;
    if (row + row_step < rows) next.load(route, row + row_step);
    Choice choice = scores.choose(route);
    if (one_row) return list_one_row(route, choice);
    choice.rank = row;
    if (lane < route.top_k && choice.expert != kAbsent) {
      choice.rank = alone ? atomicAdd(own_counters + choice.expert, 1)
                          : atomicAdd(route.counters + choice.expert * kCounterStride, 1);
      if (choice.rank < kMostPackedInputs) first_rows[choice.expert][choice.rank] = row;
    }
    if (lane < per_row) {
      route.chosen[row * per_row + lane] = choice;
      if (choice.expert != kAbsent) route.gather[choice.expert * route.rows + choice.rank] = row;
    }
  }
  if (one_row) return;
  __syncthreads();
  if (!alone && !__syncthreads_or(threadIdx.x < 32 && warp_arrives_last(route.counters + 1, gridDim.x))) return;

  const int tokens = route.group_tokens;
  const auto groups_of = [&](int count) { return static_cast<int>(ceil_div<unsigned>(count, tokens)); };
  const int count = alone ? own_counters[threadIdx.x] : atomicExch(route.counters + threadIdx.x * kCounterStride, 0);
  const int shared_groups = route.shared_grouped ? groups_of(rows) : 0;
  const int2 before = exclusive_scan({count, groups_of(count)}, warp_totals);
  const int first = before.x + (route.shared ? route.rows : 0), first_group = before.y + shared_groups;
  const auto group = [&](int expert, int start, int size, int index) {
    // As few groups as possible are wide, and those come first.
    const int narrow = narrow_tokens(tokens);
    const int wide = ceil_div(max(size - groups_of(size) * narrow, 0), max(tokens - narrow, 1));
    const int rank = index * narrow + min(index, wide) * (tokens - narrow);
    TokenGroup made{expert, start + rank, min(index < wide ? tokens : narrow, size - rank), expert * route.rows + rank};
    if (!alone || made.count > kMostPackedInputs) return made;
    if (expert == route.held) {
      made.inputs = 0x03020100 + rank * 0x01010101;
    } else if (index == 0) {
      made.inputs = load_unaligned<int>(first_rows[expert]);
    } else {
      const int* listed = route.gather + std::exchange(made.inputs, 0);
      for (int i = 0; i < made.count; ++i) made.inputs |= __ldcg(listed + i) << 8 * i;
    }
    return made;
  };
  for (int i = threadIdx.x; i < shared_groups; i += kThreads) route.token_groups[i] = group(route.held, 0, rows, i);
  for (int i = 0; i < groups_of(count); ++i) route.token_groups[first_group + i] = group(threadIdx.x, first, count, i);
  if (count > 0) route.starts[threadIdx.x] = first;
  if (threadIdx.x == kThreads - 1) *route.group_count = first_group + groups_of(count), route.starts[route.held] = 0;
}

}  // namespace

void launch(const Route& route, const Queue& queue) {
  dispatch<8, 16>(route.experts <= 256 ? 8 : 16, [&](auto per_lane) {
    enqueue<route_kernel<per_lane.value>>(
        queue, {dim3(route.rows <= kMostPackedRows ? 1 : ceil_div(route.rows, kWarps)), kThreads}, route);
  });
}

}  // namespace sluice::cuda
