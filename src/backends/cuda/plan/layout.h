#pragma once

#include <functional>
#include <map>
#include <vector>

#include "backends/cuda/kernels/launches.h"
#include "backends/cuda/plan/lacks.h"
#include "backends/cuda/plan/memory.h"
#include "backends/cuda/plan/step_layout.h"

namespace sluice::cuda {

class Offload;
class Scheduler;

// Adds one op's launches to a schedule.
using OpPlanner = std::function<void(Scheduler&)>;

// A plan, and the launches that it describes.
struct Schedule {
  Plan plan;
  StepLayout step;
  std::vector<Kernel> kernels;
  int64_t scratch_bytes = 0;
};

// Where a program's weights, caches and activations lie on the device, given the address of its one allocation.
struct Layout {
  // With `offload` it lays out the program of that.
  Layout(const Gpu& gpu, const Program& whole, const Precision& precision, const Capacity& capacity, const void* base,
         Offload* offload = nullptr);

  Schedule schedule(const StepShape& shape) const;
  Schedule largest_schedule() const;

  // Between rows of a value. Kernels store four elements at once.
  int stride(Value value) const { return round_up(program.info(value).width, 4); }

  RowArray rows_of(Value value) const {
    return {values[value.id], stride(value), precision[program.info(value).role] == DType::f32};
  }

  // For kernels that take nothing but bf16.
  Bf16* address(Value value) const;

  // A norm of some operand.
  struct NormSite {
    int index = 0;  // among those of a pass, or among the others
    Staging staging;
    bool by_producer = false;
  };

  Gpu gpu;
  const Program& program;
  Precision precision;
  Capacity capacity;
  Bucket largest;  // no bucket exceeds it in any count
  DeviceMemory memory;

  std::vector<std::byte*> values;
  std::map<const op::Operand*, NormSite> norms;
  std::map<int, const NormSite*> producer_norms;  // by value
  int pass_norms = 0, model_norms = 0;
  int64_t value_bytes = 0;
  StepNeeds step_needs;
  bool placing_drafter = false;
  std::map<const op::Attention*, AttentionLayer> attention_layers;

  int pages_per_slot = 0;
  int* page_tables = nullptr;
  int* window_page_tables = nullptr;
  Cursor* cursors = nullptr;
  Run* runs = nullptr;
  Bf16* carried_hidden = nullptr;  // see op::Join
  SlotSampling* sampling = nullptr;
  LogitBias* biases = nullptr;
  uint32_t* token_records = nullptr;

  float* conditions = nullptr;  // Step::conditions
  std::byte* step = nullptr;
  int inbox_bytes = 0;
  uint32_t* masks = nullptr;
  double* squares = nullptr;
  std::byte* split_sums = nullptr;
  unsigned* route_counters = nullptr;
  unsigned* followers_done = nullptr;  // see AttentionDecode
  std::byte* scratch = nullptr;        // of whichever op is running

 private:
  void place_values();

  std::vector<const Op*> ops_;  // a pass of the drafter, the model, the upkeep
  int pass_ops_ = 0;
  std::vector<OpPlanner> planners_;
};

// Each places an op's weights and caches.
OpPlanner place(const op::Collective& collective, Layout& layout);
OpPlanner place(const op::Embed& embed, Layout& layout);
OpPlanner place(const op::Features& features, Layout& layout);
OpPlanner place(const op::Norm& norm, Layout& layout);
OpPlanner place(const op::Linear& linear, Layout& layout);
OpPlanner place(const op::SwiGlu& glu, Layout& layout);
OpPlanner place(const op::Attention& attention, Layout& layout);
OpPlanner place(const op::LatentAttention& attention, Layout& layout);
OpPlanner place(const op::GatedDelta& delta, Layout& layout);
OpPlanner place(const op::Moe& moe, Layout& layout);
OpPlanner place(const op::Head& head, Layout& layout);
OpPlanner place(const op::Pool& pool, Layout& layout);
OpPlanner place(const op::Join& join, Layout& layout);
OpPlanner place(const op::Store& store, Layout& layout);
OpPlanner place(const op::Convolution& filter, Layout& layout);
OpPlanner place(const op::GroupNorm& norm, Layout& layout);
OpPlanner place(const op::Snake& snake, Layout& layout);

}  // namespace sluice::cuda
