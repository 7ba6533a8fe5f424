#include "ranks/part.h"

#include <algorithm>

#include "ranks/shares.h"
#include "ranks/stages.h"
#include "ranks/tensor_split.h"

namespace sluice::ranks {
namespace {

constexpr int kLargestSuggestion = 64;

class PlannedGroup final : public Group {
 public:
  using Group::Group;

  void sum(const void*, void*, int64_t, DType, void*) override { refuse(); }
  void broadcast(void*, int64_t, int, void*) override { refuse(); }
  void gather(void*, int64_t, void*) override { refuse(); }

 private:
  static void refuse() { fail("a part that was made for planning cannot run"); }
};

std::shared_ptr<Group> planned(int rank, int size) { return std::make_shared<PlannedGroup>(rank, size); }

bool divides(const Program& whole, int size, bool expert_parallel) {
  try {
    columns_of(whole, {0, size});  // which fails far sooner
    split_layers(whole, planned(0, size), expert_parallel);
    return true;
  } catch (const Indivisible&) {
    return false;
  }
}

[[noreturn]] void refuse(const Program& whole, const Topology& topology, std::string_view cause) {
  std::vector<std::string> sizes{"1"};
  for (int size = 2; size <= kLargestSuggestion; ++size) {
    if (divides(whole, size, topology.expert_parallel)) sizes.push_back(std::to_string(size));
  }
  const bool whole_experts_help = !topology.expert_parallel && divides(whole, topology.tensor, true);
  fail("--tensor-parallel-size {} does not fit this model: {}. Sizes that do: {}. Or {}", topology.tensor, cause,
       join(sizes, ", "), whole_experts_help ? "add --enable-expert-parallel" : "use --pipeline-parallel-size");
}

}  // namespace

Program part_of(const Program& whole, const Topology& topology, const Groups& groups) {
  try {
    Program part = topology.tensor > 1 ? split_layers(whole, groups.tensor, topology.expert_parallel) : whole;
    if (topology.pipeline > 1) keep_stage(part, groups.stages);
    if (topology.per_replica() > 1) split_heads(part, groups.replica);
    return part;
  } catch (const Indivisible& error) {
    refuse(whole, topology, error.what());
  }
}

Program part_of(const Program& whole, const Topology& topology, int rank) {
  return part_of(
      whole, topology,
      Groups{planned(topology.share_of(rank), topology.tensor), planned(topology.stage_of(rank), topology.pipeline),
             planned(rank % topology.per_replica(), topology.per_replica())});
}

}  // namespace sluice::ranks
