#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "backends/cpu/frame.h"
#include "runtime/arena.h"
#include "runtime/traffic.h"

namespace sluice::cpu {

// The parts of a step, in order. Masks arrive before the sampling, and drafts are accepted after it.
enum class Phase { draft, model, sampling, upkeep };

// One launch: what it does, and what the visible plan says of it.
struct Stage {
  std::string kernel;
  std::function<void(Tally&, const StepShape&)> tally;
  std::function<void(Frame&)> run;
  bool needs_readouts = false;
  bool samples = false;
  std::vector<const PackedMatrix*> products;                        // those that are known before the step
  const std::vector<const PackedMatrix*>* next_products = nullptr;  // of the next stage that has some
  std::string label;
  Phase phase = Phase::model;

  bool runs_in(Phase now, int readouts) const { return phase == now && (!needs_readouts || readouts > 0); }
};

// As op::Attention describes them.
struct Rotary {
  std::vector<float> frequencies;
  std::vector<uint8_t> axes;
  float gain = 1;

  bool operator==(const Rotary&) const = default;
};

// Turns a program into the stages that run any step within a capacity, and works out where everything lies in memory.
// It allocates none of that memory and reads no weights.
class Planner {
 public:
  Planner(const Program& program, const Precision& precision, const Capacity& capacity, const Kernels& kernels,
          int threads);

  const Program& program;
  const Precision precision;
  const Capacity capacity;
  const Kernels& kernels;
  const int threads;

  // For the ops, while they are planned.

  void add(Stage stage);
  // All of the op as one stage.
  void add_whole(std::string_view kernel, std::function<void(Frame&)> run,
                 std::vector<const PackedMatrix*> products = {});
  const PackedMatrix* pack(const Matrix& matrix, const PackedMatrix* gate = nullptr);  // once for each name
  const PackedMatrix* pack_derived(Matrix matrix) { return pack(derived_.emplace_back(std::move(matrix))); }

  // Ops that name the same owner share a part.
  CachePart page_part(const void* owner, int64_t bytes) { return part(owner, needs_.per_page, bytes); }
  CachePart window_part(const void* owner, int64_t bytes) { return part(owner, needs_.per_window_page, bytes); }
  CachePart slot_part(const void* owner, int64_t bytes) { return part(owner, needs_.per_slot, bytes); }

  // An int in each slot: how many drafts its last step kept.
  CachePart accepted_drafts() { return slot_part(&capacity, sizeof(int)); }

  // Makes room for this many products in one region.
  void expect_products(int64_t count);

  // These two last for the op that asks for them. Each thread has its own local, for the length of a task.
  template <typename T>
  Buffer<T> buffer(int64_t count) {
    lifetimes_.push_back({count * int64_t{sizeof(T)}, op_index_, op_index_});
    return {static_cast<int>(lifetimes_.size()) - 1};
  }

  template <typename T>
  Local<T> local(int64_t count) {
    const Local<T> array = take<T>(local_bytes_, count);
    scratch_bytes_ = std::max(scratch_bytes_, local_bytes_);
    return array;
  }

  // The cosines, then the sines, of each row's angles, times the gain. Layers that turn alike share them.
  Buffer<float> rotations(const Rotary& rotary);

  // For the back end and the executor.

  Plan describe(const StepShape& shape) const;
  std::optional<CachePart> accepted_drafts_if_used() const;
  const MemoryNeeds& needs() const { return needs_; }
  const std::vector<Stage>& stages() const { return stages_; }
  const ArenaLayout& arena() const { return arena_; }
  int64_t scratch_bytes() const { return scratch_bytes_; }
  int64_t most_jobs() const { return most_jobs_; }
  Weights& weights() { return weights_; }

 private:
  CachePart part(const void* owner, int64_t& used, int64_t bytes);
  void plan(const std::vector<Op>& ops, Phase phase);

  std::vector<Stage> stages_;
  std::map<std::string_view, const PackedMatrix*> packed_;
  std::map<const void*, CachePart> parts_;
  std::deque<Matrix> derived_;
  Weights weights_;
  std::vector<Lifetime> lifetimes_;
  std::vector<std::pair<Rotary, Buffer<float>>> rotations_;
  ArenaLayout arena_;
  MemoryNeeds needs_;
  int64_t scratch_bytes_ = 0;
  int64_t most_jobs_ = 0;
  const Op* op_ = nullptr;
  Phase phase_ = Phase::model;
  int op_index_ = 0;
  int64_t local_bytes_ = 0;
};

// Turns rows of `logits` that start with this rank's share into whole ones.
void plan_gather(Planner& planner, const op::Head::Split& split, Buffer<float> logits, int stride);

// Such as "gemm[nvfp4+bf16]".
std::string with_formats(std::string_view kernel, const std::vector<const Matrix*>& matrices);

// Each adds the stages of one op.
void plan_op(Planner& planner, const Op& op, const op::Collective& collective);
void plan_op(Planner& planner, const Op& op, const op::Embed& embed);
void plan_op(Planner& planner, const Op& op, const op::Linear& linear);
void plan_op(Planner& planner, const Op& op, const op::SwiGlu& glu);
void plan_op(Planner& planner, const Op& op, const op::Attention& attention);
void plan_op(Planner& planner, const Op& op, const op::GatedDelta& delta);
void plan_op(Planner& planner, const Op& op, const op::Moe& moe);
void plan_op(Planner& planner, const Op& op, const op::Head& head);
void plan_op(Planner& planner, const Op& op, const op::Join& join);
void plan_op(Planner& planner, const Op& op, const op::Store& store);
void plan_op(Planner& planner, const Op& op, const op::Norm& norm);
void plan_op(Planner& planner, const Op& op, const op::LatentAttention& attention);
void plan_op(Planner& planner, const Op& op, const op::Features& features);
void plan_op(Planner& planner, const Op& op, const op::Pool& pool);
void plan_op(Planner& planner, const Op& op, const op::Convolution& filter);
void plan_op(Planner& planner, const Op& op, const op::GroupNorm& norm);
void plan_op(Planner& planner, const Op& op, const op::Snake& snake);

}  // namespace sluice::cpu
