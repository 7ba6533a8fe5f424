#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/primitives.cuh"

// A warp chooses one row's experts and appends the row to their lists. The last block to finish cuts the lists into
// groups. The order within a list varies from run to run, and changes no result.
namespace sluice::cuda {
namespace {

constexpr int kThreads = kMaxExperts;
constexpr int kWarps = kThreads / 32;

// Returns this lane's choice, without its rank. The lanes up to top_k have one.
template <int kPerLane>
__device__ Choice choose(const Route& route, int row) {
  const int lane = lane_index();
  const float* logits = route.logits + int64_t{row} * route.stride;
  const float shared_logit = route.shared_gated ? __ldcg(logits + route.experts) : INFINITY;
  uint32_t keys[kPerLane];  // 0 once taken
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    keys[i] = lane + 32 * i < route.experts ? max(ordered_key(__ldcg(logits + lane + 32 * i)), 1U) : 0;
  }

  int expert = 0;
  float logit = -INFINITY;
  for (int k = 0; k < route.top_k; ++k) {
    uint32_t own = 0;
    int own_expert = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (keys[i] > own) own = keys[i], own_expert = lane + 32 * i;
    }
    const uint32_t best = __reduce_max_sync(kAllLanes, own);
    const int winner = __reduce_min_sync(kAllLanes, own == best ? own_expert : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = lane + 32 * i == winner ? 0 : keys[i];
    if (lane == k) expert = winner, logit = from_ordered_key(best);
  }

  const float largest = __shfl_sync(kAllLanes, logit, 0);
  const float weight = __expf(logit - largest);
  float total = weight;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (!route.renormalise && keys[i] != 0) total += __expf(from_ordered_key(keys[i]) - largest);
  }
  total = lanes_sum(total);
  return lane < route.top_k ? Choice{expert, 0, weight / total} : Choice{route.experts, row, sigmoid(shared_logit)};
}

// The sum over all earlier threads.
__device__ int exclusive_scan(int value, int (&warp_totals)[kWarps]) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_index() >= distance) sum += earlier;
  }
  if (lane_index() == 31) warp_totals[threadIdx.x / 32] = sum;
  __syncthreads();
  return sum - value + __reduce_add_sync(kAllLanes, lane_index() < threadIdx.x / 32 ? warp_totals[lane_index()] : 0);
}

template <int kPerLane>
__global__ void __maxnreg__(56) route_kernel(const __grid_constant__ Route route, uint64_t* stamp) {
  __shared__ unsigned own_counters[kMaxExperts];  // a lone block needs no others
  __shared__ int warp_totals[2][kWarps];
  const int rows = __ldcg(&route.step.counts->rows);
  const int row = blockIdx.x * kWarps + warp_index(), lane = lane_index();
  const int per_row = route.top_k + route.shared;
  const bool alone = gridDim.x == 1;
  own_counters[threadIdx.x] = 0;
  __syncthreads();
  await_predecessor(stamp);

  if (row < rows) {
    Choice choice = choose<kPerLane>(route, row);
    if (lane < route.top_k) {
      choice.rank = alone ? atomicAdd(own_counters + choice.expert, 1)
                          : atomicAdd(route.counters + choice.expert * kCounterStride, 1);
    }
    if (lane < per_row) {
      route.choices[row * per_row + lane] = choice;
      route.gather[choice.expert * route.rows + choice.rank] = row;
    }
  }
  __syncthreads();
  if (!alone && !__syncthreads_or(threadIdx.x < 32 && warp_arrives_last(route.counters + 1, gridDim.x))) return;

  const int count = alone ? own_counters[threadIdx.x] : atomicExch(route.counters + threadIdx.x * kCounterStride, 0);
  const int groups = ceil_div(count, route.group_tokens);
  const int shared_groups = route.shared_grouped ? ceil_div(rows, route.group_tokens) : 0;
  const int first = exclusive_scan(count, warp_totals[0]) + (route.shared ? route.rows : 0);
  const int first_group = exclusive_scan(groups, warp_totals[1]) + shared_groups;
  const auto group = [&](int expert, int start, int size, int index) {
    const int rank = index * route.group_tokens;
    return TokenGroup{expert, start + rank, min(route.group_tokens, size - rank), expert * route.rows + rank};
  };
  for (int i = threadIdx.x; i < shared_groups; i += kThreads) route.groups[i] = group(route.experts, 0, rows, i);
  for (int i = 0; i < groups; ++i) route.groups[first_group + i] = group(threadIdx.x, first, count, i);
  if (count > 0) route.starts[threadIdx.x] = first;
  if (threadIdx.x == kThreads - 1) *route.group_count = first_group + groups, route.starts[route.experts] = 0;
}

}  // namespace

void launch(const Route& route, const Queue& queue) {
  dispatch<8, 16>(route.experts <= 256 ? 8 : 16, [&](auto per_lane) {
    enqueue<route_kernel<per_lane.value>>(queue, {dim3(ceil_div(route.rows, kWarps)), kThreads}, route);
  });
}

}  // namespace sluice::cuda
