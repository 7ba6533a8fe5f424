#include "backends/cuda/kernels/activation.cuh"
#include "backends/cuda/kernels/fours.cuh"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/norm.h"
#include "backends/cuda/kernels/pipeline.cuh"

// A block holds one group of one row in registers, or a run of the columns that follow the groups.
namespace sluice::cuda {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kFours = kMaxNormGroup / (4 * kMostThreads);  // of a thread

__device__ __forceinline__ float block_sum(float value) {
  __shared__ float of_warps[kMostThreads / 32];
  value = lanes_sum(value);
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = lanes_sum(lane_index() < blockDim.x / 32 ? of_warps[lane_index()] : 0);
  __syncthreads();
  return value;
}

class NormBlock {
 public:
  __device__ __forceinline__ explicit NormBlock(const Norm& norm)
      : norm_(norm), grouped_(static_cast<int>(blockIdx.y) < norm.groups) {
    if (grouped_) {
      first_ = __ldg(norm.edges + blockIdx.y), end_ = __ldg(norm.edges + blockIdx.y + 1);
    } else {
      first_ = norm.grouped_width + (blockIdx.y - norm.groups) * 4 * kFours * blockDim.x;
      end_ = norm.width;
    }
  }

  __device__ __forceinline__ void run(uint64_t* stamp) {
    if (blockIdx.x == 0) prefetch_weights();
    const bool live = static_cast<int>(blockIdx.x) < __ldcg(norm_.count);
    const int type = norm_.modulation.scale ? __ldcg(&norm_.modulation.extras[blockIdx.x].type) : 0;
    await_predecessor(stamp);
    if (!live) return;
    read();
    if (grouped_) normalise();
    if (norm_.modulation.scale) modulate(int64_t{type} * norm_.modulation.type_stride);
    if (norm_.residual.data) meet(norm_.residual, [&](float4& x, float4 y) { accumulate(x, norm_.residual_gain, y); });
    write();
  }

 private:
  __device__ __forceinline__ int column_of(int i) const { return first_ + 4 * (i * blockDim.x + threadIdx.x); }

  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      if (column_of(i) < end_) visit(fours_[i], column_of(i));
    }
  }

  // Calls visit(x, load(its column)). No branch parts the loads, so all are on their way before the first is used;
  // columns past the end read the first instead.
  template <typename Load, typename Visit>
  __device__ __forceinline__ void meet_loaded(Load load, Visit visit) {
    float4 others[kFours];
#pragma unroll
    for (int i = 0; i < kFours; ++i) others[i] = load(column_of(i) < end_ ? column_of(i) : first_);
#pragma unroll
    for (int i = 0; i < kFours; ++i) visit(fours_[i], others[i]);
  }

  template <typename Visit>
  __device__ __forceinline__ void meet(const RowArray& array, Visit visit) {
    const int64_t row = int64_t{blockIdx.x} * array.stride;
    const auto as = [&](bool wide) {
      meet_loaded([&](int column) { return load_four(array.data, row + column, wide); }, visit);
    };
    array.wide ? as(true) : as(false);
  }

  __device__ __forceinline__ void multiply(const float* weights) {
    meet_loaded([&](int column) { return load_four(weights + column); }, [](float4& x, float4 y) { x = x * y; });
  }

  __device__ __forceinline__ void add(const float* weights) {
    if (weights)
      meet_loaded([&](int column) { return load_four(weights + column); }, [](float4& x, float4 y) { x = x + y; });
  }

  __device__ __forceinline__ void prefetch_weights() {
    for_each([&](float4&, int column) {
      if (column % 32 != 0) return;
      if (norm_.source_bias) prefetch_line(norm_.source_bias + column);
      if (grouped_) prefetch_line(norm_.scale + column);
      if (grouped_ && norm_.bias) prefetch_line(norm_.bias + column);
      if (norm_.staging.scaled) prefetch_line(norm_.staging.scale + column);
    });
  }

  __device__ __forceinline__ void prefetch(const RowArray& array) {
    if (array.data == nullptr || threadIdx.x % 8 != 0) return;
    for_each([&](float4&, int column) {
      prefetch_line(array.data + (int64_t{blockIdx.x} * array.stride + column) * (array.wide ? 4 : 2));
    });
  }

  __device__ __forceinline__ void read() {
    prefetch(norm_.factor), prefetch(norm_.residual);
    meet(norm_.source, [&](float4& x, float4 y) { x = y * norm_.inner_gain; });
    add(norm_.source_bias);
    if (norm_.activation != Activation::none) {
      for_each([&](float4& four, int) {
        four = each_of(four, [&](float x) { return norm_.outer_gain * activate(norm_.activation, x); });
      });
    }
    if (norm_.factor.data) meet(norm_.factor, [](float4& x, float4 y) { x = x * y; });
  }

  __device__ __forceinline__ void normalise() {
    const float inverse_width = __fdividef(1, end_ - first_);
    if (norm_.centred) {
      float sum = 0;
      for_each([&](float4& x, int) { sum += x.x + x.y + x.z + x.w; });
      const float mean = block_sum(sum) * inverse_width;
      for_each([&](float4& x, int) { accumulate(x, -mean, {1, 1, 1, 1}); });
    }
    float squares = 0;
    for_each([&](float4& x, int) { squares += dot(x, x); });
    multiply(norm_.scale);
    const float factor = rsqrtf(block_sum(squares) * inverse_width + norm_.eps);
    for_each([&](float4& x, int) { x = x * factor; });
    add(norm_.bias);
  }

  __device__ __forceinline__ void modulate(int64_t first) {
    multiply(norm_.modulation.scale + first);
    if (norm_.modulation.shift) add(norm_.modulation.shift + first);
  }

  __device__ __forceinline__ void write() {
    const int64_t row = int64_t{blockIdx.x} * norm_.output.stride;
    for_each([&](float4& x, int column) { store_four(norm_.output.data, row + column, norm_.output.wide, x); });
    if (blockIdx.y == 0 && 4 * threadIdx.x < norm_.padding)
      store_four(norm_.output.data, row + norm_.width + 4 * threadIdx.x, norm_.output.wide, {});
    const Staging& staging = norm_.staging;
    if (!staging.scaled) return;
    float squares = 0;
    for_each([&](float4& x, int) { squares += dot(x, x); });
    multiply(staging.scale);
    for_each([&](float4& x, int column) { store_four(staging.scaled + row + column, x); });
    squares = lanes_sum(squares);
    if (lane_index() == 0) add_squares(staging, blockIdx.x, squares);
  }

  const Norm& norm_;
  bool grouped_;
  int first_, end_;
  float4 fours_[kFours] = {};
};

__global__ void __launch_bounds__(kMostThreads) norm_kernel(const __grid_constant__ Norm norm, uint64_t* stamp) {
  admit_successor();
  NormBlock(norm).run(stamp);
}

}  // namespace

void launch(const Norm& norm, const Queue& queue) {
  const int threads = norm.groups > 0 ? round_up(ceil_div(norm.widest_group, 4 * kFours), 32) : 128;
  const int runs = ceil_div(norm.width - norm.grouped_width, 4 * kFours * threads);
  enqueue<norm_kernel>(queue, {dim3(norm.rows, norm.groups + runs), dim3(threads)}, norm);
}

}  // namespace sluice::cuda
