// A GEMM's place in a schedule: the launches that prepare its operands, and how it overlaps its neighbours.
#include <algorithm>
#include <utility>

#include "backends/cuda/plan/scheduler.h"
#include "base/format.h"

namespace sluice::cuda {
namespace {

// With fewer rows memory is the limit, or rounding the weights costs more than it saves.
constexpr int kLeastFp8Rows = 129, kLeastRoundedWeightRows = 512;

// Hands the job to the last launch if that is a gated norm which makes its input. Both ops use the same scratch
// memory, so the job's must end before what the norm reads.
bool rounds_in_producer(const RoundInputs& job, Schedule& schedule, const Traffic& written) {
  auto* norm = std::get_if<GdnPrefill>(&schedule.kernels.back());
  if (norm == nullptr || norm->output != job.input ||
      reinterpret_cast<std::byte*>(job.scales + job.rows) > norm->recurrence)
    return false;
  norm->rounded = job;
  std::vector<Traffic>& traffic = schedule.plan.launches.back().traffic;
  if (!norm->has_other_readers) traffic.pop_back();
  traffic.push_back(written);
  return true;
}

void round_operands(Gemm& gemm, GemmProblem& problem, Scheduler& scheduler, Schedule& schedule,
                    const std::string& part) {
  const Role role = problem.segments.front().packing == Packing::nvfp4 ? Role::nvfp4_prefill : Role::fp8_prefill;
  const int width = problem.segments.front().k_tiles * kTileCols;
  for (PackedMatrix& weights : problem.segments) {
    if (weights.packing != Packing::nvfp4) continue;
    RoundWeights job{weights, weights};
    job.target.packing = Packing::fp8;
    job.target.tiles = scheduler.scratch<std::byte>(job.target.bytes());
    job.target.row_scales = scheduler.scratch<float>(int64_t{weights.strips} * kStripRows);
    scheduler.add("round_weights", job, scheduler.tally().writes(Role::nvfp4_prefill, job.target.bytes()), part);
    weights = job.target;
  }

  // The GEMM loads weights early, so this must come between it and their rounding.
  const int rows = gemm.gather ? scheduler.bucket().rows() : problem.rows;
  const int64_t elements = int64_t{rows} * width;
  const RoundInputs job{gemm.input, rows, width, scheduler.scratch<std::byte>(elements),
                        scheduler.scratch<float>(rows)};
  if (!rounds_in_producer(job, schedule, {role, DType::fp8, elements, /*written=*/true})) {
    scheduler.add("round_inputs", job, scheduler.tally().reads(Role::linear_input, elements).writes(role, elements),
                  part);
  }
  gemm.input = reinterpret_cast<const Bf16*>(job.output);
  gemm.input_scales = job.scales;
}

// Whether memory is a GEMM's limit, and the next cannot be resident and loading while it runs.
bool leaves_memory_idle(const Gemm& gemm) {
  return gemm.tiling.wgmma && gemm.groups == nullptr && gemm.rows <= std::min(gemm.tiling.tokens, 128);
}

// Has a GEMM's first weights fetched into L2: by the launch before if that can, or else by itself as it starts.
void plan_prefetch(const Gpu& gpu, Gemm& gemm, const GemmProblem& problem, std::vector<Kernel>& before) {
  if (auto* previous = std::get_if<Gemm>(&before.back())) {
    if (leaves_memory_idle(*previous)) previous->next = prefetch_of(gpu, problem, previous->tiling.blocks());
  } else if (std::holds_alternative<Combine>(before.back())) {
    auto* experts = std::get_if<Experts>(&before.rbegin()[1]);
    if (experts != nullptr && gemm.tiling.wgmma) experts->next = prefetch_of(gpu, problem, experts->blocks);
  } else if (auto* delta = std::get_if<GdnDecode>(&before.back()); delta != nullptr && delta->streaming_blocks > 0) {
    delta->next = prefetch_of(gpu, problem, delta->streaming_blocks);
  } else if (leaves_memory_idle(gemm)) {
    gemm.own = prefetch_of(gpu, problem, gemm.tiling.blocks());
  }
}

}  // namespace

bool Scheduler::multiplies_in_fp8(const Matrix& matrix, const PackedMatrix& packed) const {
  if (!layout_.gpu.hopper || matrix.cols % (2 * kTileCols) != 0 || matrix.cols > kMostRoundedColumns) return false;
  const auto asked = [&](Role role, int rows) {
    return layout_.precision[role] == DType::fp8 && bucket_.rows() >= rows;
  };
  if (packed.packing == Packing::nvfp4) return packed.count == 1 && asked(Role::nvfp4_prefill, kLeastRoundedWeightRows);
  return (packed.packing == Packing::fp8 || packed.packing == Packing::fp8_block) &&
         matrix.input_rounding != InputRounding::none && asked(Role::fp8_prefill, kLeastFp8Rows);
}

unsigned* Scheduler::take_counters() {
  return reinterpret_cast<unsigned*>(layout_.squares + std::get<BeginStep>(schedule_.kernels.front()).square_count++);
}

unsigned* Scheduler::take_turn() { return last_turn_ = take_counters(); }

void Scheduler::add(Experts experts, const Tally& tally) {
  fit_experts(layout_.gpu, experts, std::get_if<Gemm>(&schedule_.kernels.back()));
  experts.next_turn = take_turn();
  experts.tickets = experts.next_turn + 1;
  add(sluice::format("moe_experts[{}]", name_of(experts.phases[ExpertsPhase::kUp].weights.packing)), experts, tally);
}

void Scheduler::add(Gemm gemm, GemmProblem problem, const Tally& tally, const std::string& part) {
  std::vector<std::string> formats;
  for (const PackedMatrix& segment : problem.segments) {
    if (std::ranges::count(formats, name_of(segment.packing)) == 0) formats.emplace_back(name_of(segment.packing));
  }
  if (problem.fp8) round_operands(gemm, problem, *this, schedule_, part);

  problem.residual = gemm.residual != nullptr;
  problem.gathers = gemm.gather != nullptr;
  const Kernel& last = schedule_.kernels.back();
  problem.follows_experts =
      bucket_.decodes == 1 && (std::holds_alternative<ExpertStrips>(last) || std::holds_alternative<Combine>(last));
  problem.warm = warm_;
  std::vector<int> key{
      problem.rows, problem.group_tokens, problem.groups,   problem.residual, problem.gathers,        problem.fp8,
      warm_.tokens, warm_.warp_strips,    warm_.warpgroups, warm_.fp8,        problem.follows_experts};
  for (const PackedMatrix& segment : problem.segments) {
    key.insert(key.end(), {static_cast<int>(segment.packing), segment.strips, segment.k_tiles});
  }
  const auto [known, is_new] = tilings_.try_emplace(key);
  if (is_new) known->second = choose_tiling(layout_.gpu, problem);
  apply_tiling(gemm, problem, known->second);
  if (gemm.tiling.wgmma) warm_ = gemm.tiling.wgmma_shape();

  Gemm* previous = std::get_if<Gemm>(&schedule_.kernels.back());
  keep_apart(layout_.gpu, gemm, previous);
  plan_prefetch(layout_.gpu, gemm, problem, schedule_.kernels);
  if (layout_.gpu.hopper) {
    gemm.turn = last_turn_;
    gemm.next_turn = take_turn();
    gemm.arrivals = gemm.next_turn + 1;
    if (gemm.just_routed || gemm.tiling.wgmma) gemm.turn = nullptr;
    if (gemm.turn != nullptr && previous == nullptr) gemm.prefetch_cycles = cycles_per_stage(layout_.gpu, gemm);
  }
  gemm.split_sums = layout_.split_sums;
  gemm.parts = reinterpret_cast<float*>(layout_.split_sums + mma_sum_bytes(layout_.gpu));

  const char* core = gemm.tiling.fp8 ? "fp8" : gemm.tiling.wgmma ? "wgmma" : "mma";
  add(sluice::format("gemm_{}[{}]", core, join(formats, "+")), gemm, tally, part);
  if (problem.fp8) {
    Traffic& input = schedule_.plan.launches.back().traffic.front();
    input = {Role::fp8_prefill, DType::fp8, input.bytes / size_of(input.dtype)};
  }
}

}  // namespace sluice::cuda
