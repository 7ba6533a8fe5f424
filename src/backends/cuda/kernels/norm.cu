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
    await_predecessor(stamp);
    if (!live) return;
    read();
    if (grouped_) normalise();
    if (norm_.modulation.scale) modulate();
    if (norm_.residual.data)
      for_each([&](float4& x, int column) { accumulate(x, norm_.residual_gain, at(norm_.residual, column)); });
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

  static __device__ __forceinline__ float4 at(const RowArray& array, int column) {
    return load_four(array.data, int64_t{blockIdx.x} * array.stride + column, array.wide);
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

  __device__ __forceinline__ void read() {
    float4 others[kFours] = {};  // all loads are on their way before the first is used
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const int column = column_of(i);
      if (column >= end_) continue;
      fours_[i] = at(norm_.source, column);
      if (norm_.source_bias) others[i] = load_four(norm_.source_bias + column);
    }
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const int column = column_of(i);
      if (column >= end_) continue;
      fours_[i] = fours_[i] * norm_.inner_gain + others[i];
      if (norm_.factor.data) others[i] = at(norm_.factor, column);
    }
    if (norm_.activation != Activation::none) {
      for_each([&](float4& four, int) {
        four = each_of(four, [&](float x) { return norm_.outer_gain * activate(norm_.activation, x); });
      });
    }
#pragma unroll
    for (int i = 0; i < kFours && norm_.factor.data; ++i) fours_[i] = fours_[i] * others[i];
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
    for_each([&](float4& x, int column) { squares += dot(x, x), x = x * load_four(norm_.scale + column); });
    const float factor = rsqrtf(block_sum(squares) * inverse_width + norm_.eps);
    for_each([&](float4& x, int column) { x = x * factor + (norm_.bias ? load_four(norm_.bias + column) : float4{}); });
  }

  __device__ __forceinline__ void modulate() {
    const Norm::Modulation& by = norm_.modulation;
    const int64_t row = int64_t{__ldcg(&by.extras[blockIdx.x].type)} * by.type_stride;
    for_each([&](float4& x, int column) {
      x = x * load_four(by.scale + row + column) + (by.shift ? load_four(by.shift + row + column) : float4{});
    });
  }

  __device__ __forceinline__ void write() {
    const int64_t row = int64_t{blockIdx.x} * norm_.output.stride;
    for_each([&](float4& x, int column) { store_four(norm_.output.data, row + column, norm_.output.wide, x); });
    if (blockIdx.y == 0 && 4 * threadIdx.x < norm_.padding)
      store_four(norm_.output.data, row + norm_.width + 4 * threadIdx.x, norm_.output.wide, {});
    const Staging& staging = norm_.staging;
    if (!staging.scaled) return;
    float squares = 0;
    for_each([&](float4& x, int column) {
      squares += dot(x, x);
      store_four(staging.scaled + row + column, x * load_four(staging.scale + column));
    });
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
