#include "diffusion/modulation.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "diffusion/packing.h"
#include "tensor/rows.h"

namespace sluice::diffusion {
namespace {

using Projection = op::Linear::Output;

// The order of a block's projection.
constexpr int kVideo = 0, kText = 1, kAudio = 2, kModalities = 3;

// Pruned checkpoints keep a few principal components of the embedding, as a table over time.
constexpr int kCurvePoints = 1025, kCurveWidth = 8;

constexpr int kLoadedTogether = 8;  // projections, of half a gigabyte each

int rows_of(const Projection& projection) { return projection.shards.front().rows; }
int cols_of(const Projection& projection) { return projection.shards.front().cols; }

// These two give the projections' results side by side, in a row for each row of `inputs`.
std::vector<float> project_on_device(const Runner& runner, std::span<const Projection> projections,
                                     const std::vector<float>& inputs) {
  Program program{.feature_width = cols_of(projections.front())};
  const nn::Tensor x = nn::features(program, 0, program.feature_width, Role::linear_input);
  op::Pool pool;
  for (const Projection& projection : projections) {
    pool.sources.push_back(nn::project("adaln_proj", {x}, {{projection, Role::signal}}).front().value);
  }
  program.ops.push_back({"pool", pool});
  return runner.run(program, whole_step(inputs, program.feature_width));
}

// In float32, for what comes before the blocks' own matrices: its error would be the same in all of them.
std::vector<float> project_on_host(const Runner& runner, std::span<const Projection> projections,
                                   const std::vector<float>& inputs) {
  const int64_t cols = cols_of(projections.front()), count = std::ssize(inputs) / cols;
  int64_t width = 0, column = 0;
  for (const Projection& projection : projections) width += rows_of(projection);
  std::vector<float> results(count * width);
  for (const Projection& projection : projections) {
    runner.pause();
    for (int row = 0; row < rows_of(projection); ++row, ++column) {
      const std::vector<float> weights = dense_row(projection.shards.front(), row);
      for (int64_t i = 0; i < count; ++i) {
        results[i * width + column] =
            std::transform_reduce(weights.begin(), weights.end(), &inputs[i * cols], projection.bias[row]);
      }
    }
  }
  return results;
}

// Cosines, then sines.
std::vector<float> sinusoids(std::span<const float> times, int width) {
  constexpr double kLongestPeriod = 1e4;
  const int half = width / 2;
  std::vector<float> rows;
  for (const float time : times) {
    for (int j = 0; j < width; ++j) {
      const double angle = time * std::pow(kLongestPeriod, -static_cast<double>(j % half) / half);
      rows.push_back(static_cast<float>(j < half ? std::cos(angle) : std::sin(angle)));
    }
  }
  return rows;
}

std::vector<float> along_curve(const std::vector<float>& curve, std::span<const float> times) {
  std::vector<float> rows;
  for (const float time : times) {
    const float place = time * (kCurvePoints - 1);
    const int below = std::min(static_cast<int>(place), kCurvePoints - 2);
    for (int j = below * kCurveWidth; j < (below + 1) * kCurveWidth; ++j) {
      rows.push_back(std::lerp(curve[j], curve[j + kCurveWidth], place - static_cast<float>(below)));
    }
  }
  return rows;
}

}  // namespace

Modulation::Modulation(const Weights& root, const Config& config) : width_(config.size("hidden_size")) {
  const auto read = [](const Weights& module, int rows, int cols, MatrixUse use = MatrixUse::projection) {
    return nn::Linear{module, rows, {.bias = true, .use = use}}.output(cols);
  };
  int embedding = config.size("time_embed_dim");
  if ((root / "final_layer.adaln_proj.linear").has_matrix() && !(root / "time_embedder.proj_in").has_matrix()) {
    curve_ = (root / "adaln_t_table").vector({{kCurvePoints, kCurveWidth}});
    embedding = kCurveWidth;
  } else {
    const int frequencies = config.size("freq_dim"), inner = config.size("time_embed_hidden_dim");
    if (frequencies % 2 != 0) config.refuse("freq_dim", "it must be even");
    embedder_ = {read(root / "time_embedder.proj_in", inner, frequencies, kDelicate),
                 read(root / "time_embedder.proj_out", embedding, inner, kDelicate)};
  }
  const int layers = config.count("num_layers");
  if (int64_t{layers + 1} * kModalities * 6 * width_ > Config::kMaxSize) {
    config.refuse("hidden_size", "that is too wide for so many layers");
  }
  for (int i = 0; i < layers; ++i) {
    projections_.push_back(read(root / "blocks" / i / "adaln_proj.linear", kModalities * 6 * width_, embedding));
  }
  projections_.push_back(read(root / "final_layer.adaln_proj.linear", 2 * width_, embedding));
}

// What the projections read, a row for each time.
std::vector<float> Modulation::embed(const Runner& runner, std::span<const float> times) const {
  if (embedder_.empty()) return along_curve(curve_, times);
  std::vector<float> rows = sinusoids(times, cols_of(embedder_.front()));
  for (const Projection& layer : embedder_) {
    rows = project_on_host(runner, {&layer, 1}, rows);
    for (float& x : rows) x /= 1 + std::exp(-x);
  }
  return rows;
}

std::vector<std::vector<float>> Modulation::for_steps(const Runner& runner, std::span<const Times> steps) const {
  struct Source {
    int64_t time = 0;  // an index into `times`
    int modality = 0;
  };
  std::vector<float> times{kKeyframeTime};
  std::vector<std::array<Source, kRowTypes>> sources;
  for (const Times& step : steps) {
    const int64_t video = std::ssize(times), audio = video + 1, keyframe = step.video > kKeyframeTime ? video : 0;
    times.insert(times.end(), {step.video, step.audio});
    sources.push_back({{{video, kText}, {video, kVideo}, {audio, kAudio}, {keyframe, kVideo}}});
  }
  const std::vector<float> embeddings = embed(runner, times);
  const auto project = curve_.empty() ? project_on_device : project_on_host;

  std::vector tables(steps.size(), std::vector<float>(int64_t{kRowTypes} * columns()));
  for (int layer = 0; layer <= layers();) {
    const std::span<const Projection> loaded =
        std::span(projections_).subspan(layer, std::min(kLoadedTogether, layers() + 1 - layer));
    const std::vector<float> results = project(runner, loaded, embeddings);
    const int64_t stride = std::ssize(results) / std::ssize(times);
    const float* first = results.data();
    for (const Projection& projection : loaded) {
      const int modalities = layer < layers() ? kModalities : 1, count = rows_of(projection) / modalities;
      for (size_t step = 0; step < steps.size(); ++step) {
        float* to = &tables[step][first_column(layer, Branch::attention)];
        for (const auto& [time, modality] : sources[step]) {
          std::copy_n(first + time * stride + modality % modalities * count, count, to);
          // Of a shift, a scale and a gate, the scale is centred on zero.
          for (int scale = width_; scale < count; scale += 3 * width_) {
            for (float& factor : std::span(to + scale, width_)) factor += 1;
          }
          to += columns();
        }
      }
      first += rows_of(projection);
      ++layer;
    }
  }
  return tables;
}

}  // namespace sluice::diffusion
