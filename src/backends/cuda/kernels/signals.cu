#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/primitives.cuh"
#include "backends/cuda/kernels/signals.h"

namespace sluice::cuda {
namespace {

// The rows of a sequence.
struct Extent {
  int first = 0, rows = 0;
};

// It is empty for a row that the step lacks.
__device__ __forceinline__ Extent sequence_of(const StepView& step, int index) {
  if (index >= __ldcg(&step.counts->rows)) return {};
  const Row row = load_struct(step.rows + index);
  return {index - row.offset, __ldcg(&step.runs[row.slot].kept)};
}

// A product whose patches are gathered as they are loaded. A block makes kPoints by kOutputs results, kDepth terms at a
// time. Tensor cores would round the operands, and all of a clip's convolutions are only a few TFLOP.
class ConvolutionBlock {
 public:
  static constexpr int kThreads = 256, kPoints = 128, kOutputs = 64;

  __device__ __forceinline__ explicit ConvolutionBlock(const Convolve& filter) : filter_(filter) {}

  __device__ __forceinline__ void run() {
    __shared__ Shared shared;
    if (threadIdx.x < kPoints) shared.places[threadIdx.x] = place_of(blockIdx.x * kPoints + threadIdx.x);
    __syncthreads();
    if (shared.places[0].lines == 0) return;
    fetch(shared);
    begin_sums(shared);
    for (int left = taps() * ceil_div(filter_.signals.channels, kDepth); left > 0; --left) {
      stage(shared);
      __syncthreads();
      if (left > 1) fetch(shared);
      multiply(shared);
      __syncthreads();
    }
    for_each_sum(shared, [&](float sum, int, int64_t at) { filter_.signals.output[at] = sum; });
  }

 private:
  // Threads form a square. One side is the channel while they load, and the output while they multiply.
  static constexpr int kDepth = 16;
  static constexpr int kOwnPoints = kPoints / kDepth, kOwnOutputs = kOutputs / kDepth;
  static constexpr int kSkew = 4;  // spreads the stores over the banks

  // Of an output point. One that the step lacks has no lines.
  struct alignas(16) Place {
    int first_line, lines;  // of its sequence in the input
    int y, x;
  };

  struct alignas(16) Shared {
    Place places[kPoints];
    float patches[kDepth][kPoints + kSkew], weights[kDepth][kOutputs + kSkew];
  };

  static __device__ __forceinline__ int minor() { return threadIdx.x % kDepth; }
  static __device__ __forceinline__ int major() { return threadIdx.x / kDepth; }

  __device__ __forceinline__ Place place_of(int point) const {
    const int row_lines = filter_.signals.row_points / filter_.columns, own_lines = row_lines / filter_.down.stride;
    const int columns = filter_.columns / filter_.across.stride, line = point / columns;
    const Extent sequence = sequence_of(filter_.signals.step, line / own_lines);
    return {sequence.first * row_lines, sequence.rows * row_lines, line - sequence.first * own_lines, point % columns};
  }

  __device__ __forceinline__ int taps() const { return filter_.down.count * filter_.across.count; }

  __device__ __forceinline__ void begin_tap(const Shared& shared) {
    const int tap_y = tap_ / filter_.across.count, tap_x = tap_ % filter_.across.count;
#pragma unroll
    for (int i = 0; i < kOwnPoints; ++i) {
      const Place place = shared.places[i * kDepth + major()];
      const int y = filter_.down.source(place.y, tap_y, place.lines);
      const int x = filter_.across.source(place.x, tap_x, filter_.columns);
      sources_[i] = y == Taps::kZero || x == Taps::kZero ? Taps::kZero : (place.first_line + y) * filter_.columns + x;
    }
  }

  // The next kDepth channels of a tap.
  __device__ __forceinline__ void fetch(const Shared& shared) {
    if (first_channel_ == 0) begin_tap(shared);
    const int channels = filter_.signals.channels, channel = first_channel_ + minor();
    const auto load = [&](const float* array, int row, bool wanted) {
      return wanted && channel < channels ? __ldcg(array + int64_t{row} * channels + channel) : 0;
    };
#pragma unroll
    for (int i = 0; i < kOwnPoints; ++i)
      patches_[i] = load(filter_.signals.input, sources_[i], sources_[i] != Taps::kZero);
#pragma unroll
    for (int j = 0; j < kOwnOutputs; ++j) {
      const int output = blockIdx.y * kOutputs + j * kDepth + major();
      weights_[j] = load(filter_.weights, output * taps() + tap_, output < filter_.outputs);
    }
    first_channel_ += kDepth;
    if (first_channel_ >= channels) first_channel_ = 0, ++tap_;
  }

  __device__ __forceinline__ void stage(Shared& shared) const {
#pragma unroll
    for (int i = 0; i < kOwnPoints; ++i) shared.patches[minor()][i * kDepth + major()] = patches_[i];
#pragma unroll
    for (int j = 0; j < kOwnOutputs; ++j) shared.weights[minor()][major() * kOwnOutputs + j] = weights_[j];
  }

  __device__ __forceinline__ void multiply(const Shared& shared) {
#pragma unroll
    for (int term = 0; term < kDepth; ++term) {
#pragma unroll
      for (int i = 0; i < kOwnPoints; ++i) {
#pragma unroll
        for (int j = 0; j < kOwnOutputs; ++j)
          sums_[i][j] +=
              shared.patches[term][major() * kOwnPoints + i] * shared.weights[term][minor() * kOwnOutputs + j];
      }
    }
  }

  // Calls visit(sum, its output channel, its index in the output) for each that exists.
  template <typename Visit>
  __device__ __forceinline__ void for_each_sum(const Shared& shared, Visit visit) {
#pragma unroll
    for (int i = 0; i < kOwnPoints; ++i) {
      const int point = major() * kOwnPoints + i;
      const bool exists = shared.places[point].lines > 0;
#pragma unroll
      for (int j = 0; j < kOwnOutputs; ++j) {
        const int output = blockIdx.y * kOutputs + j * kDepth + minor();
        if (exists && output < filter_.outputs)
          visit(sums_[i][j], output, (int64_t{blockIdx.x} * kPoints + point) * filter_.outputs + output);
      }
    }
  }

  // Among the stores, each of these loads would wait for the one before.
  __device__ __forceinline__ void begin_sums(const Shared& shared) {
    if (filter_.residual)
      for_each_sum(shared, [&](float& sum, int, int64_t at) { sum = __ldcg(filter_.residual + at); });
    if (filter_.bias)
      for_each_sum(shared, [&](float& sum, int output, int64_t) { sum += __ldg(filter_.bias + output); });
  }

  const Convolve& filter_;
  int tap_ = 0, first_channel_ = 0;                   // to fetch next
  int sources_[kOwnPoints];                           // the points of the input that meet that tap
  float patches_[kOwnPoints], weights_[kOwnOutputs];  // on their way to shared memory
  float sums_[kOwnPoints][kOwnOutputs] = {};
};

__global__ void __launch_bounds__(ConvolutionBlock::kThreads, 2)
    convolution_kernel(const __grid_constant__ Convolve filter, uint64_t* stamp) {
  await_predecessor(stamp);
  ConvolutionBlock(filter).run();
}

constexpr int kNormThreads = 1024;

// The block of a sequence's first row takes one group of the whole sequence.
__global__ void __launch_bounds__(kNormThreads)
    group_norm_kernel(const __grid_constant__ GroupNorm norm, uint64_t* stamp) {
  __shared__ double2 of_warps[kNormThreads / 32];
  await_predecessor(stamp);
  const Signals& signals = norm.signals;
  const Extent sequence = sequence_of(signals.step, blockIdx.y);
  if (sequence.rows == 0 || sequence.first != blockIdx.y) return;
  const int members = signals.channels / norm.groups, count = sequence.rows * signals.row_points * members;
  const auto for_each = [&](auto visit) {
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += kNormThreads) {
      const int channel = blockIdx.x * members + i % members;
      const int64_t at = int64_t{sequence.first * signals.row_points + i / members} * signals.channels + channel;
      visit(__ldcg(signals.input + at), at, channel);
    }
  };

  double sum = 0, squares = 0;
  for_each([&](double x, int64_t, int) { sum += x, squares += x * x; });
  sum = lanes_sum(sum), squares = lanes_sum(squares);
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = {sum, squares};
  __syncthreads();
  const double centre = lanes_sum(of_warps[lane_index()].x) / count;
  const double variance = fmax(lanes_sum(of_warps[lane_index()].y) / count - centre * centre, 0.0);
  const float mean = centre, gain = rsqrt(variance + norm.eps);
  for_each([&](float x, int64_t at, int channel) {
    signals.output[at] = silu((x - mean) * gain * __ldg(norm.scale + channel) + __ldg(norm.bias + channel));
  });
}

constexpr int kSnakeThreads = 128;

// A thread makes one output, and for itself the kTaps points at twice the rate that lie behind it.
__global__ void __launch_bounds__(kSnakeThreads) snake_kernel(const __grid_constant__ Snake snake, uint64_t* stamp) {
  constexpr int kTaps = Snake::kTaps, kLead = kTaps / 2 - 1;
  await_predecessor(stamp);
  const Signals& signals = snake.signals;
  const Extent sequence = sequence_of(signals.step, blockIdx.x);
  const int element = blockIdx.y * kSnakeThreads + threadIdx.x, channel = element % signals.channels;
  if (sequence.rows == 0 || element >= signals.row_points * signals.channels) return;
  const int t = (blockIdx.x - sequence.first) * signals.row_points + element / signals.channels;
  const int length = sequence.rows * signals.row_points;
  const auto at = [&](int point) {
    return int64_t{sequence.first * signals.row_points + min(max(point, 0), length - 1)} * signals.channels + channel;
  };

  float x[2 * kLead + 1], s[kTaps];  // from input[t - kLead] and s[2t - kLead] on
#pragma unroll
  for (int i = 0; i <= 2 * kLead; ++i) x[i] = __ldcg(signals.input + at(t - kLead + i));
  const float frequency = __ldg(snake.frequency + channel), gain = __ldg(snake.gain + channel);
#pragma unroll
  for (int n = 0; n < kTaps; ++n) {
    float u = 0;
#pragma unroll
    for (int k = n % 2; k < kTaps; k += 2) u += snake.up[k] * x[kLead + (n - k) / 2];
    const float sine = sinpif(frequency * u * static_cast<float>(M_1_PI));  // unlike sinf, it needs no stack
    s[n] = u + gain * sine * sine;
  }
#pragma unroll
  for (int n = kLead - 1; n >= 0; --n) s[n] = 2 * t + n - kLead < 0 ? s[n + 1] : s[n];
  float sum = 0;
#pragma unroll
  for (int n = 0; n < kTaps; ++n) {
    if (n > kLead && 2 * t + n - kLead >= 2 * length) s[n] = s[n - 1];
    sum += snake.down[n] * s[n];
  }
  signals.output[at(t)] = sum;
}

}  // namespace

void launch(const Convolve& filter, const Queue& queue) {
  using Block = ConvolutionBlock;
  const int points = filter.signals.rows * (filter.signals.row_points / filter.down.stride / filter.across.stride);
  enqueue<convolution_kernel>(
      queue, {dim3(ceil_div(points, Block::kPoints), ceil_div(filter.outputs, Block::kOutputs)), Block::kThreads},
      filter);
}

void launch(const GroupNorm& norm, const Queue& queue) {
  enqueue<group_norm_kernel>(queue, {dim3(norm.groups, norm.signals.rows), kNormThreads}, norm);
}

void launch(const Snake& snake, const Queue& queue) {
  const int width = snake.signals.row_points * snake.signals.channels;
  enqueue<snake_kernel>(queue, {dim3(snake.signals.rows, ceil_div(width, kSnakeThreads)), kSnakeThreads}, snake);
}

}  // namespace sluice::cuda
