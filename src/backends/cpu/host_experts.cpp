#include "backends/cpu/host_experts.h"

#include "backends/cpu/workshop.h"

namespace sluice::cpu {
namespace {

// Every layer reads and writes these, which stand for the caller's arrays.
constexpr Value kInput{0}, kScores{1}, kOutput{2};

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

std::unique_ptr<Planner> plan(const Program& program, const Precision& precision, int rows, const Options& options) {
  return std::make_unique<Planner>(program, precision, Capacity{.rows = rows}, chosen_kernels(options),
                                   chosen_threads(options));
}

}  // namespace

struct HostExperts::Impl {
  Impl(const Layers& layers, const Precision& precision, int most_rows, const Options& options)
      : program(program_of(layers)), workshop(plan(program, precision, most_rows, options)), rows(most_rows) {}

  Program program;
  Workshop workshop;
  std::vector<Batch::Row> rows;
};

int64_t HostExperts::bytes(const Layers& layers, int most_rows, const Options& options) {
  const MemoryNeeds needs = plan(program_of(layers), resolve_precision(Device::cpu, {}), most_rows, options)->needs();
  return needs.weights + needs.workspace;
}

HostExperts::HostExperts(const Layers& layers, const Precision& precision, int most_rows, const Options& options)
    : impl_(std::make_unique<Impl>(layers, precision, most_rows, options)) {}

HostExperts::~HostExperts() = default;

void HostExperts::mix(int layer, int rows, const float* x, const float* scores, float* y) {
  Frame& frame = impl_->workshop.frame;
  frame.rows = std::span(impl_->rows).first(rows);
  for (const auto& [value, array] : {std::pair{kInput, x}, {kScores, scores}, {kOutput, y}}) {
    frame.buffers[value.id] = reinterpret_cast<std::byte*>(const_cast<float*>(array));
  }
  const std::span<const Stage> stages = impl_->workshop.planner->stages();
  const size_t count = stages.size() / impl_->program.ops.size();
  for (const Stage& stage : stages.subspan(layer * count, count)) stage.run(frame);
}

}  // namespace sluice::cpu
