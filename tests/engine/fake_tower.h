#pragma once

#include "fake_backend.h"

namespace sluice::test {

// Adds a tower whose tokens are single pixels. Its features are those of a black picture.
inline Model with_tower(Model model) {
  constexpr int kWidth = 16;
  const auto program = [](int feature_width, int pooled_width) {
    Program program{.feature_width = feature_width};
    const Value value = program.add_value(pooled_width, Role::activation);
    program.ops = {{"features", op::Features{.output = value}}, {"pool", op::Pool{{value}}}};
    return program;
  };
  model.tower = Tower{.blocks = program(image::kChannels + kWidth, kWidth),
                      .merger = program(kWidth, kFakeWidth),
                      .min_pixels = 1,
                      .max_pixels = 100,
                      .patch_side = 1,
                      .merge = 1,
                      .frames = 1,
                      .deviation = {1, 1, 1},
                      .positions = synthetic_matrix("positions", WeightFormat::f32, 4, kWidth, 1)};
  return model;
}

inline Request with_black_picture(Request request, int side) {
  request.prompt.resize(request.prompt.size() + side * side + 1);
  request.images = {{0, std::make_shared<image::Picture>(image::Bitmap{side, side}, image::Bounds{1, 1, 100})}};
  return request;
}

struct TowerBackend final : FakeBackend {
  std::function<bool()> run_part = [] { return false; };

  struct TowerExecutor final : Executor {
    TowerExecutor(const TowerBackend& backend, int width) : backend(backend), width(width) {}

    void submit(const Step& step) override { rows = step.tokens.size(); }
    bool run_part() override { return backend.run_part(); }
    std::vector<ScoredToken> collect() override { return {}; }
    std::vector<float> take_vectors() override { return std::vector<float>(rows * width, 1); }
    const Plan& last_plan() const override { fail("the fake has no plan"); }
    std::vector<double> last_launch_seconds() override { fail("the fake has no plan"); }
    std::vector<float> read(Value /*kept*/) override { fail("the fake has no values"); }

    const TowerBackend& backend;
    size_t width, rows = 0;
  };

  std::unique_ptr<Executor> load(const Program& program, const Precision& precision,
                                 const Capacity& capacity) const override {
    if (program.pooled_width() == 0) return FakeBackend::load(program, precision, capacity);
    return std::make_unique<TowerExecutor>(*this, program.pooled_width());
  }
};

}  // namespace sluice::test
