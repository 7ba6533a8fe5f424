#include "backends/cpu/host_experts.h"

#include "backends/cpu/workshop.h"

namespace sluice::cpu {
namespace {

// Every layer reads and writes these, which stand for the caller's arrays.
constexpr Value kInput{0}, kScores{1}, kOutput{2};

// Among the stages of a layer.
constexpr int kRoute = 0, kContract = 2;

Program program_of(const HostExperts::Layers& layers) {
  Program program{.values = std::vector<ValueInfo>(3)};
  for (const op::Moe* layer : layers) {
    op::Moe moe = *layer;
    moe.input.value = kInput;
    moe.scores = kScores;
    moe.residual.reset();
    moe.output = kOutput;
    program.ops.push_back({"experts", std::move(moe)});
  }
  return program;
}

}  // namespace

struct HostExperts::Impl {
  Impl(const Layers& layers, const Precision& precision, int most_rows, const Options& options)
      : program(program_of(layers)),
        workshop(std::make_unique<Planner>(program, precision, Capacity{.rows = most_rows}, chosen_kernels(options),
                                           chosen_threads(options))),
        rows(most_rows) {}

  std::span<const Stage> stages_of(int layer) const {
    const std::span<const Stage> all = workshop.planner->stages();
    const size_t count = all.size() / program.ops.size();
    return all.subspan(layer * count, count);
  }

  void bind(int row_count, const float* x, const float* scores, const float* y) {
    workshop.frame.rows = std::span(rows).first(row_count);
    for (const auto& [value, array] : {std::pair{kInput, x}, {kScores, scores}, {kOutput, y}}) {
      workshop.frame.buffers[value.id] = reinterpret_cast<std::byte*>(const_cast<float*>(array));
    }
  }

  Program program;
  Workshop workshop;
  std::vector<Batch::Row> rows;
  std::vector<const PackedMatrix*> foreseen;  // of the next layer
};

HostExperts::HostExperts(const Layers& layers, const Precision& precision, int most_rows, const Options& options)
    : impl_(std::make_unique<Impl>(layers, precision, most_rows, options)) {}

HostExperts::~HostExperts() = default;

void HostExperts::mix(int layer, int rows, const float* x, const float* scores, const float* forecast, float* y) {
  Frame& frame = impl_->workshop.frame;
  if (forecast != nullptr) {
    impl_->bind(1, nullptr, forecast, nullptr);
    impl_->stages_of(layer + 1)[kRoute].run(frame);
    impl_->foreseen = frame.chosen_products;
  }
  impl_->bind(rows, x, scores, y);
  const std::span<const Stage> stages = impl_->stages_of(layer);
  for (const Stage& stage : stages) {
    if (forecast != nullptr && &stage == &stages[kContract]) frame.team.lookahead().expect(impl_->foreseen);
    stage.run(frame);
  }
}

void HostExperts::fetch_ahead() { impl_->workshop.team.lookahead().fetch(0); }

}  // namespace sluice::cpu
