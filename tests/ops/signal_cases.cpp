// The ops of convolutional networks, which hold f32's accuracy on every device.
#include "base/format.h"
#include "ops/harness/scenario.h"

namespace sluice::test {
namespace {

// Records one op, whose input is the features.
class Filtering {
 public:
  explicit Filtering(int width) : input_(features(width)) {}

  Random random{1};

  Value features(int width) {
    const op::Features given{.first = program_.feature_width};
    program_.feature_width += width;
    return add(given, width);
  }

  template <typename Kind>
  Scenario finish(Kind kind, int width) {
    kind.input = input_;
    add(std::move(kind), width);
    Scenario scenario{program_, Script(program_), {.roundings = 2, .all_f32 = true}};
    scenario.script.step({{0, 1}, {1, 37}, {2, 2}, {3, 5}});
    scenario.script.sweep({1, 3, 70});
    return scenario;
  }

 private:
  template <typename Kind>
  Value add(Kind kind, int width) {
    const Value output = kind.output = program_.add_value(width, Role::signal);
    program_.values.back().kept = true;
    program_.ops.push_back({format("op{}", output.id), std::move(kind)});
    return output;
  }

  Program program_;
  Value input_;
};

struct Filter {
  const char* name;
  int row_lines, columns, channels, outputs;
  Taps down, across;
  bool biased = true;  // and with a residual
};

constexpr Taps kAround{.count = 3, .before = 1, .mirrored = true}, kHalving{.count = 3, .stride = 2, .mirrored = true};

constexpr Filter kFilters[]{
    {"pointwise", 1, 1, 32, 200, {}, {}, false},
    {"dilated", 5, 1, 20, 20, {.count = 7, .before = 15, .dilation = 5}, {}},
    {"to_one_channel", 40, 1, 8, 1, {.count = 7, .before = 3}, {}, false},
    {"deep", 1, 1, 256, 68, {.count = 11, .before = 5}, {}},
    {"of_pixels", 4, 10, 3, 70, kAround, kAround},
    {"halving", 4, 6, 12, 6, kHalving, kHalving},
    {"with_unlike_axes", 2, 9, 6, 20, {.count = 2, .before = 1}, {.count = 5, .before = 4, .stride = 3, .dilation = 2}},
};

Scenario convolution(const Filter& shape) {
  const int points = shape.row_lines * shape.columns;
  const int width = points / shape.down.stride / shape.across.stride * shape.outputs;
  Filtering b(points * shape.channels);
  op::Convolution filter{
      .channels = shape.channels, .columns = shape.columns, .down = shape.down, .across = shape.across};
  const float bound = std::sqrt(3.0F / static_cast<float>(filter.reach()));
  filter.weights = b.random.several(shape.outputs * filter.reach(), -bound, bound);
  if (shape.biased) {
    filter.bias = b.random.several(shape.outputs, -1, 1);
    filter.residual = b.features(width);
  }
  return b.finish(filter, width);
}

Scenario group_norm(int row_points, int channels, int groups) {
  Filtering b(row_points * channels);
  return b.finish(op::GroupNorm{.groups = groups,
                                .eps = 0.01F,
                                .scale = b.random.several(channels, 0.5F, 1.5F),
                                .bias = b.random.several(channels, -1, 1)},
                  row_points * channels);
}

Scenario snake(int row_points, int channels) {
  Filtering b(row_points * channels);
  op::Snake snake{.frequency = b.random.several(channels, 0.2F, 4), .gain = b.random.several(channels, 0.2F, 2)};
  for (float& tap : snake.up) tap = b.random.between(-0.7F, 0.7F);
  for (float& tap : snake.down) tap = b.random.between(-0.5F, 0.5F);
  return b.finish(snake, row_points * channels);
}

}  // namespace

Cases signal_cases() {
  Cases cases{
      {"group_norm_of_small_groups", [] { return group_norm(50, 12, 4); }},
      {"group_norm_of_one_group", [] { return group_norm(3, 64, 1); }},
      {"snake_of_one_point_a_row", [] { return snake(1, 200); }},
      {"snake_of_few_channels", [] { return snake(100, 3); }},
  };
  for (const Filter& filter : kFilters) {
    cases.push_back({format("convolution_{}", filter.name), [=] { return convolution(filter); }});
  }
  return cases;
}

}  // namespace sluice::test
