#include "cli/explain_ranks.h"

#include "base/json.h"
#include "cli/output.h"
#include "engine/sizing.h"
#include "ranks/part.h"

namespace sluice::cli {
namespace {

void count_collectives(const Program& part, const Precision& precision, const StepShape& shape, StageReport& report) {
  const auto add = [&](int64_t elements, Role role) {
    ++report.collectives;
    report.collective_bytes += elements * size_of(precision[role]);
  };
  for (const Op& op : part.ops) {
    if (const auto* collective = std::get_if<op::Collective>(&op.kind)) {
      const ValueInfo& info = part.info(collective->input ? *collective->input : *collective->output);
      add(int64_t{shape.rows()} * info.width, info.role);
    } else if (const auto* head = std::get_if<op::Head>(&op.kind); head != nullptr && head->split) {
      add(int64_t{shape.readouts} * head->split->whole_rows, Role::logits);
    }
  }
}

}  // namespace

std::vector<StageReport> report_stages(const Prepared& prepared, const ranks::Topology& topology,
                                       const StepShape& shape) {
  const Backend& backend = *prepared.backends.front();
  const Hardware hardware = backend.hardware();
  const Capacity capacity = wanted_capacity(hardware.device, prepared.model.max_positions, prepared.options);
  std::vector<StageReport> stages;
  for (int rank = 0; rank < topology.per_replica(); rank += topology.tensor) {
    const Program part = ranks::part_of(prepared.model.program, topology, rank);
    StageReport& report = stages.emplace_back(StageReport{.first_rank = rank,
                                                          .ranks = topology.tensor,
                                                          .memory = backend.memory(part, prepared.precision, capacity),
                                                          .plan = backend.plan(part, prepared.precision, shape)});
    for (const Launch& launch : report.plan.launches) report.cost.add(launch, hardware, 0);
    count_collectives(part, prepared.precision, shape, report);
  }
  return stages;
}

Json json_of(const std::vector<StageReport>& stages) {
  Json ranks = Json::array();
  for (const StageReport& stage : stages) {
    for (int rank = stage.first_rank; rank < stage.first_rank + stage.ranks; ++rank) {
      ranks.push_back({{"rank", rank},
                       {"weight_bytes", stage.memory.weights},
                       {"workspace_bytes", stage.memory.workspace},
                       {"kv_bytes_per_token", stage.memory.per_page / kPageTokens},
                       {"state_bytes_per_sequence", stage.memory.per_slot},
                       {"bytes_per_step", stage.cost.bytes()},
                       {"collectives_per_step", stage.collectives},
                       {"collective_bytes_per_step", stage.collective_bytes}});
    }
  }
  return ranks;
}

std::string ranks_table(const std::vector<StageReport>& stages) {
  std::vector<TableRow> rows{{"ranks", "weights", "workspace", "KV a token", "state a sequence", "bytes a step",
                              "collectives", "their bytes"}};
  for (const StageReport& stage : stages) {
    const int last = stage.first_rank + stage.ranks - 1;
    rows.push_back({stage.ranks == 1 ? std::to_string(last) : sluice::format("{}-{}", stage.first_rank, last),
                    human_bytes(stage.memory.weights), human_bytes(stage.memory.workspace),
                    human_bytes(stage.memory.per_page / kPageTokens), human_bytes(stage.memory.per_slot),
                    human_bytes(stage.cost.bytes()), std::to_string(stage.collectives),
                    human_bytes(stage.collective_bytes)});
  }
  return tabulate("lrrrrrrr", rows);
}

}  // namespace sluice::cli
