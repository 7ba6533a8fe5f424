#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "cli/commands.h"
#include "cli/explain_ranks.h"
#include "cli/folding.h"
#include "cli/loading.h"
#include "cli/output.h"

namespace sluice::cli {
namespace {

StepShape shape_for(const Explain& command) {
  StepShape shape{.decode_rows = command.batch.value_or(command.prefill > 0 ? 0 : 1), .prefill_rows = command.prefill};
  if (shape.rows() == 0) fail("the step is empty: give --batch or --prefill a number above 0");
  shape.readouts = shape.decode_rows + (shape.prefill_rows > 0 ? 1 : 0);
  shape.context = command.context.value_or(shape.decode_rows > 0 ? 1024 : 0);
  if (shape.prefill_rows == 1) shape.decode_rows += std::exchange(shape.prefill_rows, 0);  // as in a real step
  return shape;
}

Json json_of(const Launch& launch) {
  Json traffic = Json::array();
  for (const Traffic& part : launch.traffic) {
    traffic.push_back({{"role", name_of(part.role)},
                       {"dtype", name_of(part.dtype)},
                       {"bytes", part.bytes},
                       {"written", part.written}});
  }
  return {{"kernel", launch.kernel}, {"label", launch.label},     {"bytes", launch.bytes()},
          {"flops", launch.flops},   {"weights", launch.weights}, {"weight_bytes", launch.weight_bytes},
          {"traffic", traffic}};
}

Json json_of(const Model& model, const Hardware& hardware, const Plan& plan, const Cost& total) {
  Json precision, launches = Json::array();
  for (size_t i = 0; i < kRoleNames.size(); ++i)
    precision[std::string(kRoleNames[i])] = name_of(plan.precision.dtypes[i]);
  for (const Launch& launch : plan.launches) launches.push_back(json_of(launch));
  return {{"architecture", model.architecture},
          {"hardware", hardware.name},
          {"step",
           {{"decode_rows", plan.shape.decode_rows},
            {"prefill_rows", plan.shape.prefill_rows},
            {"readouts", plan.shape.readouts},
            {"context", plan.shape.context}}},
          {"precision", precision},
          {"weight_bytes_per_step", total.weight_bytes},
          {"state_bytes_per_step", total.state_bytes},
          {"activation_bytes_per_step", total.activation_bytes},
          {"flops_per_step", total.flops},
          {"bound_seconds", total.bound_seconds > 0 ? Json(total.bound_seconds) : Json()},
          {"arena_bytes", plan.arena_bytes},
          {"launches", launches}};
}

// Such as "bf16+f32 -> bf16".
std::string dtypes_of(const Launch& launch) {
  std::array<std::vector<std::string>, 2> sides;
  for (const Traffic& part : launch.traffic) {
    std::vector<std::string>& names = sides[part.written ? 1 : 0];
    if (std::ranges::count(names, name_of(part.dtype)) == 0) names.emplace_back(name_of(part.dtype));
  }
  return sluice::format("{:>8} -> {}", join(sides[0], "+"), join(sides[1], "+"));
}

std::string precision_table(const Precision& precision) {
  constexpr size_t kColumns = 3;
  std::vector<TableRow> rows(ceil_div(kRoleNames.size(), kColumns));
  for (size_t i = 0; i < kRoleNames.size(); ++i) {
    TableRow& row = rows[i % rows.size()];
    row.emplace_back(kRoleNames[i]);
    row.push_back(sluice::format("{:6}", name_of(precision.dtypes[i])));
  }
  return tabulate(std::string(2 * kColumns, 'l'), rows);
}

std::string launch_table(const FoldedPlan& folded) {
  std::vector<TableRow> rows{
      {"op", "kernel", "count", "   reads -> writes", "weights", "state", "activations", "bound us"}};
  for (const Fold& fold : folded.folds) {
    const Cost& cost = fold.cost;
    const auto each = [&](int64_t bytes) { return bytes == 0 ? "-" : human_bytes(bytes / cost.launches); };
    rows.push_back({fold.op, fold.first.kernel, std::to_string(cost.launches), dtypes_of(fold.first),
                    each(cost.weight_bytes), each(cost.state_bytes), each(cost.activation_bytes),
                    cost.bound_seconds > 0 ? sluice::format("{:.1f}", 1e6 * cost.bound_seconds / cost.launches) : "-"});
  }
  return tabulate("llrlrrrr", rows);
}

std::string totals_table(const Hardware& hardware, const Plan& plan, const Cost& total) {
  std::vector<TableRow> rows{
      {"launches", std::to_string(total.launches)},
      {"weights", human_bytes(total.weight_bytes)},
      {"KV and recurrent state", human_bytes(total.state_bytes)},
      {"activations", human_bytes(total.activation_bytes), "through an arena of " + human_bytes(plan.arena_bytes)},
      {"arithmetic", total.flops < 1e12 ? sluice::format("{:.2f} GFLOP", total.flops / 1e9)
                                        : sluice::format("{:.2f} TFLOP", total.flops / 1e12)}};
  if (total.bound_seconds > 0) {
    rows.push_back({"time at the bound", sluice::format("{:.3f} ms", 1e3 * total.bound_seconds),
                    sluice::format("at {:.0f} GB/s and {:.4g} TFLOP/s in bf16", hardware.bytes_per_second / 1e9,
                                   hardware.flops_per_second / 1e12)});
  }
  return tabulate("lrl", rows);
}

}  // namespace

void run(const Explain& command) {
  const StepShape shape = shape_for(command);
  const Prepared prepared = prepare(command.model, Purpose::plan);
  const Hardware hardware = prepared.backends.front()->hardware();
  const std::vector<StageReport> stages = report_stages(prepared, command.model.topology, shape);
  const Plan& plan = stages.front().plan;
  FoldedPlan folded;
  folded.add(plan, hardware);
  if (command.json) {
    Json json = json_of(prepared.model, hardware, plan, folded.total);
    json["ranks"] = json_of(stages);
    return print(to_text(json, 2) + "\n");
  }

  print(sluice::format("{} on {}\nOne step of {} decode and {} prefill rows, after {} tokens of context\n",
                       prepared.model.architecture, hardware.name, plan.shape.decode_rows, plan.shape.prefill_rows,
                       plan.shape.context));
  const bool split = command.model.topology.per_replica() > 1;
  if (split)
    print("\nEach rank; what follows is rank 0's, and no bound counts the collectives\n" + ranks_table(stages));
  print("\nPrecision\n" + precision_table(plan.precision));
  print("\nLaunches, folded over the layers; bytes and time are those of one\n" + launch_table(folded));
  print("\nWhole step\n" + totals_table(hardware, plan, folded.total));
}

}  // namespace sluice::cli
