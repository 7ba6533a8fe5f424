#include <algorithm>
#include <cmath>

#include "backends/cpu/planner.h"
#include "base/format.h"
#include "tensor/excerpt.h"

// The ops of convolutional networks. They take one sequence at a time, since each is long.
namespace sluice::cpu {
namespace {

// Plans body(frame, part_of) for each sequence, where part_of(value) is the sequence's part of a value.
template <typename Body>
void plan_signals(Planner& planner, std::string_view kernel, Body body) {
  planner.add_whole(kernel, [body, &program = planner.program](Frame& frame) {
    for (const Batch::Sequence& sequence : frame.sequences) {
      body(frame, [&](Value value) {
        const int64_t width = program.info(value).width;
        return std::span(frame[value] + sequence.first_row * width, sequence.rows * width);
      });
    }
  });
}

// With zeros up to a whole block of columns.
Matrix matrix_of(const op::Convolution& filter) {
  Matrix matrix;
  matrix.format = WeightFormat::f32;
  matrix.rows = filter.outputs();
  matrix.cols = filter.reach();
  matrix.codes = reinterpret_cast<const std::byte*>(filter.weights.data());
  matrix.name = format("convolution {}", filter.output.id);
  return columns_of(matrix, 0, round_up(matrix.cols, kBlockCols));
}

// Writes what an output point multiplies its weights by.
void gather(const op::Convolution& filter, std::span<const float> input, int point, float* patch) {
  const int lines = static_cast<int>(input.size() / filter.channels / filter.columns);
  const int columns = filter.columns / filter.across.stride;
  for (int i = 0; i < filter.down.count; ++i) {
    const int64_t line = filter.down.source(point / columns, i, lines);
    for (int j = 0; j < filter.across.count; ++j, patch += filter.channels) {
      const int column = filter.across.source(point % columns, j, filter.columns);
      if (line == Taps::kZero || column == Taps::kZero) {
        std::fill_n(patch, filter.channels, 0.0F);
      } else {
        std::copy_n(&input[(line * filter.columns + column) * filter.channels], filter.channels, patch);
      }
    }
  }
  std::fill_n(patch, round_up(filter.reach(), kBlockCols) - filter.reach(), 0.0F);
}

}  // namespace

// A product with the gathered patches of a batch of points, which is sized to stay in the caches.
void plan_op(Planner& planner, const Op& /*op*/, const op::Convolution& filter) {
  constexpr int kThreadFloats = 128 << 10, kFewestPoints = 256;
  const PackedMatrix* weight = planner.pack_derived(matrix_of(filter));
  const int64_t reach = weight->cols, outputs = filter.outputs();
  const int batch = std::max(planner.threads * kThreadFloats / filter.reach(), kFewestPoints);
  const Buffer<float> patches = planner.buffer<float>(batch * reach);
  plan_signals(planner, "convolution", [=, &filter](Frame& frame, const auto& part_of) {
    const std::span<float> input = part_of(filter.input), output = part_of(filter.output);
    const auto points = static_cast<int>(std::ssize(output) / outputs);
    for (int first = 0; first < points; first += batch) {
      const int count = std::min(batch, points - first);
      frame.team.for_each_row(count, reach, [&](int row, std::byte* /*scratch*/) {
        gather(filter, input, first + row, frame[patches] + row * reach);
      });
      frame.gemm.add({frame[patches], count},
                     {.weight = weight,
                      .y = &output[first * outputs],
                      .stride = outputs,
                      .residual = filter.residual ? &part_of(*filter.residual)[first * outputs] : nullptr,
                      .bias = data_or_none(filter.bias)});
      frame.gemm.run();
    }
  });
}

void plan_op(Planner& planner, const Op& /*op*/, const op::GroupNorm& norm) {
  const int channels = static_cast<int>(norm.scale.size()), members = channels / norm.groups;
  const Buffer<float> means = planner.buffer<float>(channels), gains = planner.buffer<float>(channels);
  plan_signals(planner, "group_norm", [=, &norm](Frame& frame, const auto& part_of) {
    const std::span<float> input = part_of(norm.input), output = part_of(norm.output);
    const auto points = static_cast<int>(std::ssize(input) / channels);
    float *mean = frame[means], *gain = frame[gains];
    frame.team.run(norm.groups, [&](int group, std::byte* /*scratch*/) {
      double sum = 0, squares = 0;
      for (int64_t point = 0; point < points; ++point) {
        for (const double x : input.subspan(point * channels + group * members, members)) sum += x, squares += x * x;
      }
      const double count = static_cast<double>(points) * members, centre = sum / count;
      const double deviation = std::sqrt(std::max(squares / count - centre * centre, 0.0) + norm.eps);
      for (int c = group * members; c < (group + 1) * members; ++c) {
        mean[c] = static_cast<float>(centre);
        gain[c] = static_cast<float>(norm.scale[c] / deviation);
      }
    });
    frame.team.for_each_row(points, channels, [&](int64_t point, std::byte* /*scratch*/) {
      const float* x = &input[point * channels];
      float* y = &output[point * channels];
      for (int c = 0; c < channels; ++c) y[c] = (x[c] - mean[c]) * gain[c] + norm.bias[c];
      frame.kernels.activate({Activation::silu, y, nullptr, y, channels});
    });
  });
}

void plan_op(Planner& planner, const Op& /*op*/, const op::Snake& snake) {
  constexpr int kTaps = op::Snake::kTaps, kLead = op::Snake::kLead;
  const int64_t channels = std::ssize(snake.gain);
  const Buffer<float> doubled =
      planner.buffer<float>(int64_t{2} * planner.capacity.rows * planner.program.info(snake.input).width);
  plan_signals(planner, "snake", [=, &snake](Frame& frame, const auto& part_of) {
    const std::span<float> input = part_of(snake.input), output = part_of(snake.output);
    const auto length = static_cast<int>(std::ssize(input) / channels);
    const auto add_point = [&](const float* signal, int point, int points, float weight, float* sums) {
      const float* x = signal + std::clamp(point, 0, points - 1) * channels;
      for (int c = 0; c < channels; ++c) sums[c] += weight * x[c];
    };
    frame.team.for_each_row(2 * length, channels, [&](int n, std::byte* /*scratch*/) {
      float* s = frame[doubled] + n * channels;
      std::fill_n(s, channels, 0.0F);
      for (int k = (n + kLead) % 2; k < kTaps; k += 2)
        add_point(input.data(), (n + kLead - k) / 2, length, snake.up[k], s);
      for (int c = 0; c < channels; ++c) {
        const float sine = std::sin(snake.frequency[c] * s[c]);
        s[c] += snake.gain[c] * sine * sine;
      }
    });
    frame.team.for_each_row(length, channels, [&](int t, std::byte* /*scratch*/) {
      float* y = &output[t * channels];
      std::fill_n(y, channels, 0.0F);
      for (int k = 0; k < kTaps; ++k) add_point(frame[doubled], 2 * t + k - kLead, 2 * length, snake.down[k], y);
    });
  });
}

}  // namespace sluice::cpu
