#include <algorithm>
#include <limits>

#include "backends/cpu/planner.h"
#include "backends/cpu/sampler.h"

namespace sluice::cpu {

void plan_op(Planner& planner, const Op& op, const op::Head& head) {
  const PackedMatrix* weight = planner.pack(head.weight);
  const int vocab = planner.program.vocab_size();
  const int padded = round_up(vocab, kGroupRows);
  const Buffer<int> rows = planner.buffer<int>(planner.capacity.readouts);
  const Buffer<float> all_logits = planner.buffer<float>(int64_t{planner.capacity.readouts} * padded);
  const Local<float> adjusted = planner.local<float>(padded);
  const Local<float> weights = planner.local<float>(padded);
  const Local<Sampler::Candidate> candidates = planner.local<Sampler::Candidate>(padded);

  const auto project = [=, &head](Frame& frame) {
    for (int i = 0; i < frame.readout_count(); ++i) frame[rows][i] = frame.batch->readouts[i].row;
    frame.gemm.add({frame[head.input.value], frame.readout_count(), norm_of(head.input), frame[rows]},
                   {.weight = weight, .y = frame[all_logits], .stride = padded});
    frame.gemm.run();
  };

  const auto read_out = [=, &head](Frame& frame, int index, std::byte* scratch) {
    const Batch::Readout& readout = frame.batch->readouts[index];
    const Sampler sampler{frame.kernels, vocab, padded, weights.in(scratch), candidates.in(scratch)};
    float* logits = frame[all_logits] + int64_t{index} * padded;
    if (head.soft_cap > 0) frame.kernels.soft_cap(logits, head.soft_cap, head.split ? vocab : head.weight.rows);
    std::fill(logits + vocab, logits + padded, -std::numeric_limits<float>::infinity());
    const bool scored = readout.top_logprobs != kNoLogprobs;

    ScoredToken& result = frame.batch->results[index];
    result.token = readout.token;
    if (readout.token == kSample) {
      // Scores come from the raw logits.
      const std::span<float> changed(scored ? adjusted.in(scratch) : logits, padded);
      if (scored) std::copy_n(logits, padded, changed.data());
      frame.batcher.adjust(*frame.batch, readout, changed);
      const SamplingParams& params = frame.batcher.slot(frame.rows[readout.row].slot).sampling();
      result.token = sampler.sample(changed.data(), params, readout.position);
    }
    if (scored) sampler.score(logits, result);
  };

  planner.add({.kernel = with_formats("gemm", {&head.weight}),
               .tally = [&op](Tally& tally, const StepShape&) { tally.runs(op); },
               .run = project,
               .needs_readouts = true,
               .products = {weight}});
  if (head.split) plan_gather(planner, *head.split, all_logits, padded);
  planner.add({.kernel = "sample",
               .tally = [vocab](Tally& tally,
                                const StepShape& shape) { tally.reads(Role::logits, int64_t{shape.readouts} * vocab); },
               .run =
                   [read_out](Frame& frame) {
                     frame.team.run(frame.readout_count(),
                                    [&](int index, std::byte* scratch) { read_out(frame, index, scratch); });
                   },
               .needs_readouts = true,
               .samples = true});
}

}  // namespace sluice::cpu
