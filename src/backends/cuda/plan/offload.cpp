#include "backends/cuda/plan/offload.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/plan/scheduler.h"
#include "tensor/slices.h"

namespace sluice::cuda {
namespace {

bool has_large_steps(const Layout& layout) { return layout.capacity.rows > kMostHostRows; }

bool runs_on_host(const Scheduler& scheduler) {
  return scheduler.bucket().rows() <= kMostHostRows || !has_large_steps(scheduler.layout());
}

OpPlanner place_in(DeviceMemory& bank, const op::Moe& moe, Layout& layout) {
  std::swap(layout.memory, bank);
  OpPlanner planner = place(moe, layout);
  std::swap(layout.memory, bank);
  return planner;
}

// A mixture of one. Without a gate any router will do, since the softmax of one score is 1.
op::Moe shared_expert_of(const op::Moe& moe, Value output) {
  return {.input = moe.input,
          .router = moe.shared_gate ? *moe.shared_gate : row_slice(moe.router, 0, 1),
          .top_k = 1,
          .renormalise = false,
          .experts = {*moe.shared},
          .residual = moe.residual,
          .output = output,
          .routing = {.sigmoid = moe.shared_gate.has_value()},
          .activation = moe.activation,
          .gated = moe.gated};
}

}  // namespace

std::unique_ptr<Offload> Offload::of(const Program& whole, const Options& options) {
  if (options.host_mixtures == 0) return nullptr;
  auto offload = std::make_unique<Offload>(whole, options.host_mixtures);
  return offload->layers.empty() ? nullptr : std::move(offload);
}

Offload::Offload(Program whole, int mixtures) : program(std::move(whole)) {
  std::vector<int> moved_to;
  for (Op& op : std::exchange(program.ops, {})) {
    moved_to.push_back(static_cast<int>(program.ops.size()));
    auto* attention = std::get_if<op::Attention>(&op.kind);
    if (attention != nullptr && attention->cache_of) attention->cache_of = moved_to[*attention->cache_of];
    if (auto* moe = std::get_if<op::Moe>(&op.kind); moe != nullptr && std::ssize(layers) < mixtures) {
      add_apart(op.label, std::move(*moe));
    } else {
      program.ops.push_back(std::move(op));
    }
  }
}

void Offload::add_apart(const std::string& label, op::Moe moe) {
  std::optional<size_t> router_op;
  if (!moe.scores) {
    if (!layers.empty()) add_forecast(moe.router);
    router_op = program.ops.size();
    moe.scores = program.add_value(moe.router.rows, Role::router_logits);
    program.ops.push_back({label + ".router", op::Linear{moe.input, {{{moe.router}, *moe.scores}}}});
  }
  const size_t first_op = program.ops.size();
  if (moe.shared) {
    const Value sum = program.add_value(program.info(moe.output).width, Role::residual);
    program.ops.push_back({label + ".shared", shared_expert_of(moe, sum)});
    moe.residual = sum;
  }
  moe.router = {};
  moe.shared.reset();
  moe.shared_gate.reset();
  layers.push_back({router_op, first_op, program.ops.size()});
  program.ops.push_back({label, std::move(moe)});
}

void Offload::add_forecast(const Matrix& router) {
  Layer& earlier = layers.back();
  if (!earlier.router_op || moe_of(earlier).routed_experts() != router.rows) return;
  op::Linear::Output& scores = std::get<op::Linear>(program.ops[*earlier.router_op].kind).outputs.front();
  scores.shards.push_back(router);
  program.values[scores.value.id].width += router.rows;
  earlier.forecasts = true;
}

OpPlanner Offload::place(const Op& op, Layout& layout) {
  const auto is = [&](size_t index) { return &program.ops[index] == &op; };
  const auto layer = std::ranges::find_if(layers, [&](const Layer& each) { return is(each.first_op) || is(each.op); });
  if (layer == layers.end()) return {};
  if (is(layers.front().first_op)) reserve(layout);
  OpPlanner planner = is(layer->op) ? place_routed(*layer, layout) : cuda::place(std::get<op::Moe>(op.kind), layout);
  if (!is(layer->first_op)) return planner;
  return [this, &layer = *layer, planner](Scheduler& scheduler) {
    if (runs_on_host(scheduler)) hand_over(layer, scheduler);
    planner(scheduler);
  };
}

void Offload::reserve(Layout& layout) {
  arrivals_ = layout.memory.workspace<unsigned>(1);
  if (!has_large_steps(layout)) return;
  int64_t largest = 0;
  for (const Layer& layer : layers) {
    DeviceMemory trial(nullptr, {});
    place_in(trial, moe_of(layer), layout);
    largest = std::max(largest, trial.size());
  }
  bank_start = layout.memory.workspace<std::byte>(largest);
}

void Offload::hand_over(const Layer& layer, Scheduler& scheduler) const {
  const op::Moe& moe = moe_of(layer);
  const HandOver job{.step = scheduler.step(),
                     .rows = scheduler.bucket().rows(),
                     .mixture = static_cast<int>(&layer - layers.data()),
                     .input = scheduler.address(moe.input.value),
                     .width = program.info(moe.input.value).width,
                     .scores = scheduler.address<float>(*moe.scores),
                     .experts = moe.routed_experts() * (layer.forecasts && scheduler.bucket().rows() == 1 ? 2 : 1),
                     .scores_stride = scheduler.layout().stride(*moe.scores),
                     .desk = desk,
                     .arrivals = arrivals_};
  scheduler.add("hand_over", job, scheduler.tally().reads(moe.input.value).reads(*moe.scores));
}

OpPlanner Offload::place_routed(Layer& layer, Layout& layout) const {
  const op::Moe& moe = moe_of(layer);
  OpPlanner on_device;
  if (has_large_steps(layout)) on_device = place_in(layer.bank.emplace(bank_start, Capacity{}), moe, layout);
  return [this, &layer, &moe, on_device](Scheduler& scheduler) {
    if (!runs_on_host(scheduler)) {
      scheduler.add("fetch_experts", FetchExperts{layer.stored, bank_start, layer.bank->size()}, scheduler.tally());
      return on_device(scheduler);
    }
    Tally tally = scheduler.tally().writes(moe.output);
    if (moe.residual) tally.reads(*moe.residual);
    const TakeBack job{.step = scheduler.step(),
                       .rows = scheduler.bucket().rows(),
                       .width = program.info(moe.output).width,
                       .desk = desk,
                       .residual = moe.residual ? scheduler.address(*moe.residual) : nullptr,
                       .output = scheduler.address(moe.output),
                       .norm = scheduler.staging_of(moe.output, tally)};
    scheduler.add("host_experts", job, tally);
  };
}

}  // namespace sluice::cuda
