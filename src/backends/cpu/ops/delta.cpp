#include <algorithm>
#include <cmath>

#include "backends/cpu/planner.h"
#include "base/error.h"

namespace sluice::cpu {
namespace {

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

class GatedDelta {
 public:
  GatedDelta(Planner& planner, const op::GatedDelta& op)
      : op_(op),
        shape_(op.shape),
        channels_(shape_.channels()),
        head_state_floats_(int64_t{shape_.key_dim} * shape_.value_dim),
        head_log_floats_(kBlockCols +
                         (kFoldRows + planner.capacity.drafts) * log_entry_floats(shape_.key_dim, shape_.value_dim)),
        taps_(op.conv.size()),
        history_(planner.slot_part(&op.conv, channels_ * (shape_.conv_width - 1 + planner.capacity.drafts) * 4)),
        state_(planner.slot_part(&op, shape_.value_heads * (head_state_floats_ + head_log_floats_) * 4)),
        accepted_(planner.accepted_drafts()),
        mixed_(planner.buffer<float>(planner.capacity.rows * channels_)),
        decays_(planner.local<float>(planner.capacity.rows)),
        betas_(planner.local<float>(planner.capacity.rows)) {
    auto tap = taps_.begin();
    for (int head = 0; head < 2 * shape_.key_heads + shape_.value_heads; ++head) {
      for (int i = 0; i < shape_.conv_width * width(head); ++i) {
        *tap++ = op.conv[(first_channel(head) + i % width(head)) * shape_.conv_width + i / width(head)];
      }
    }
  }

  // A task is one head of q, k or v for one sequence.
  void convolve(Frame& frame) const {
    const int heads = 2 * shape_.key_heads + shape_.value_heads;
    frame.team.run(frame.sequence_count() * heads, [&](int task, std::byte* /*scratch*/) {
      const int index = task % frame.sequence_count();
      const int head = task / frame.sequence_count();
      const Batch::Sequence& sequence = frame.sequences[index];
      const int64_t first = first_channel(head);
      float* history = reinterpret_cast<float*>(frame.states.at(sequence.slot, history_)) + first;
      for (int row = 0; sequence.position == 0 && row < shape_.conv_width - 1; ++row) {
        std::fill_n(history + row * channels_, width(head), 0.0F);
      }
      const float query_length = 1 / std::sqrt(static_cast<float>(shape_.key_dim));
      frame.kernels.convolve({.x = frame[op_.qkv] + sequence.first_row * channels_ + first,
                              .taps = &taps_[first * shape_.conv_width],
                              .history = history,
                              .stride = channels_,
                              .accepted = accepted(frame, sequence),
                              .drafts = sequence.drafts,
                              .width = shape_.conv_width,
                              .rows = sequence.rows,
                              .channels = width(head),
                              .y = mixed(frame, head, index),
                              .length = head < shape_.key_heads       ? query_length
                                        : head < 2 * shape_.key_heads ? 1.0F
                                                                      : 0.0F});
    });
  }

  // A task is one value head for one sequence.
  void recur(Frame& frame) const {
    frame.team.run(frame.sequence_count() * shape_.value_heads, [&](int task, std::byte* scratch) {
      recur_head(frame, task / shape_.value_heads, task % shape_.value_heads, scratch);
    });
  }

 private:
  int accepted(Frame& frame, const Batch::Sequence& sequence) const {
    return sequence.position == 0 ? 0 : *reinterpret_cast<int*>(frame.states.at(sequence.slot, accepted_));
  }

  // These three count the heads of q, then k, then v.
  int width(int head) const { return head < 2 * shape_.key_heads ? shape_.key_dim : shape_.value_dim; }

  int64_t first_channel(int head) const {
    const int64_t key_heads = std::min(head, 2 * shape_.key_heads);
    return key_heads * shape_.key_dim + (head - key_heads) * shape_.value_dim;
  }

  // The convolution's output, in which the rows of a head lie together.
  float* mixed(Frame& frame, int head, int sequence) const {
    return frame[mixed_] + first_channel(head) * frame.row_count() +
           int64_t{frame.sequences[sequence].first_row} * width(head);
  }

  void recur_head(Frame& frame, int index, int head, std::byte* scratch) const {
    const Batch::Sequence& sequence = frame.sequences[index];
    const int64_t first_row = sequence.first_row;
    for (int row = 0; row < sequence.rows; ++row) {
      const float* gates = frame[op_.gates] + (first_row + row) * 2 * shape_.value_heads + head;
      betas_.in(scratch)[row] = 1 / (1 + std::exp(-gates[0]));
      decays_.in(scratch)[row] =
          std::exp(-op_.decay_rate[head] * softplus(gates[shape_.value_heads] + op_.dt_bias[head]));
    }
    float* state = reinterpret_cast<float*>(frame.states.at(sequence.slot, state_)) +
                   head * (head_state_floats_ + head_log_floats_);
    if (sequence.position == 0) std::fill_n(state, head_state_floats_ + 1, 0.0F);
    int& logged = *reinterpret_cast<int*>(state + head_state_floats_);

    const int key_head = head / (shape_.value_heads / shape_.key_heads);
    const int64_t stride = int64_t{shape_.value_heads} * shape_.value_dim;
    const int64_t corner = first_row * stride + int64_t{head} * shape_.value_dim;
    logged = frame.kernels.recur({.state = state,
                                  .log = state + head_state_floats_ + kBlockCols,
                                  .logged = logged + accepted(frame, sequence),
                                  .drafts = sequence.drafts,
                                  .q = mixed(frame, key_head, index),
                                  .k = mixed(frame, shape_.key_heads + key_head, index),
                                  .v = mixed(frame, 2 * shape_.key_heads + head, index),
                                  .decays = decays_.in(scratch),
                                  .betas = betas_.in(scratch),
                                  .rows = sequence.rows,
                                  .key_dim = shape_.key_dim,
                                  .value_dim = shape_.value_dim,
                                  .y = frame[op_.output] + corner,
                                  .stride = stride});
    for (int row = 0; row < sequence.rows; ++row) {
      float* y = frame[op_.output] + corner + row * stride;
      frame.kernels.normalise(y, op_.norm, y);
      frame.kernels.gate_with_silu(y, frame[op_.z] + corner + row * stride, shape_.value_dim, y);
    }
  }

  const op::GatedDelta& op_;
  op::GatedDelta::Shape shape_;
  int64_t channels_;
  int64_t head_state_floats_, head_log_floats_;  // the log starts with its length
  std::vector<float> taps_;                      // [conv_width, channels] for each head
  CachePart history_, state_, accepted_;
  Buffer<float> mixed_;
  Local<float> decays_, betas_;
};

}  // namespace

void plan_op(Planner& planner, const Op& op, const op::GatedDelta& delta) {
  if (delta.shape.key_dim % kBlockCols != 0 || delta.shape.value_dim % kValueDimMultiple != 0) {
    fail("{} has heads of {} x {}; the CPU kernels need multiples of {} x {}", op.label, delta.shape.value_dim,
         delta.shape.key_dim, kValueDimMultiple, kBlockCols);
  }
  const auto planned = std::make_shared<const GatedDelta>(planner, delta);
  const int64_t channels = delta.shape.channels();
  planner.add({"gdn_conv",
               [=, &delta](Tally& tally, const StepShape& shape) {
                 tally.reads(delta.qkv).convolves(delta).writes(Role::gdn_activation, shape.rows() * channels);
               },
               [planned](Frame& frame) { planned->convolve(frame); }});
  planner.add({"gdn_recurrence",
               [=, &delta](Tally& tally, const StepShape& shape) {
                 tally.reads(Role::gdn_activation, shape.rows() * channels).reads(delta.gates).reads(delta.z);
                 tally.recurs(delta).writes(delta.output);
               },
               [planned](Frame& frame) { planned->recur(frame); }});
}

}  // namespace sluice::cpu
