#pragma once

#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "cli/folding.h"
#include "cli/loading.h"

// What `explain` says of a model on several ranks.
namespace sluice::cli {

// Holds for each of a stage's ranks.
struct StageReport {
  int first_rank = 0, ranks = 1;
  MemoryNeeds memory;
  Plan plan;
  Cost cost;
  int collectives = 0;
  int64_t collective_bytes = 0;  // of their results
};

// Of the first replica.
std::vector<StageReport> report_stages(const Prepared& prepared, const ranks::Topology& topology,
                                       const StepShape& shape);

Json json_of(const std::vector<StageReport>& stages);
std::string ranks_table(const std::vector<StageReport>& stages);

}  // namespace sluice::cli
