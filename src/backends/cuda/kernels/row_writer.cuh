#pragma once

#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/step_view.cuh"

// For kernels in which a thread makes four columns of a row.
namespace sluice::cuda {

constexpr int kRowThreads = 128;

inline Grid row_grid(int rows, int width) { return {dim3(rows, ceil_div(width, 4 * kRowThreads)), kRowThreads}; }

__device__ inline int first_column() { return 4 * (blockIdx.y * kRowThreads + threadIdx.x); }

class RowWriter {
 public:
  __device__ RowWriter(const StepView& step, int width, const Staging& norm)
      : norm_(norm),
        live_row_(static_cast<int>(blockIdx.x) < __ldcg(&step.counts->rows)),
        live_(live_row_ && first_column() < width),
        offset_(int64_t{blockIdx.x} * width + first_column()) {
    if (live_ && norm.scaled) scale_ = __ldg(reinterpret_cast<const float4*>(norm.scale + first_column()));
  }

  __device__ bool live_row() const { return live_row_; }
  __device__ bool live() const { return live_; }
  __device__ int64_t offset() const { return offset_; }

  // Called by whole warps, with zeros in lanes that are not live.
  __device__ void write(Bf16* output, float4 x) const {
    if (live_ && output) store_four(output + offset_, x);
    if (!live_row_ || !norm_.scaled) return;
    if (live_) store_four(norm_.scaled + offset_, {x.x * scale_.x, x.y * scale_.y, x.z * scale_.z, x.w * scale_.w});
    const float squares = lanes_sum(dot(x, x));
    if (lane_index() == 0) add_squares(norm_, blockIdx.x, squares);
  }

 private:
  const Staging& norm_;
  bool live_row_;
  bool live_;
  int64_t offset_;
  float4 scale_;
};

}  // namespace sluice::cuda
