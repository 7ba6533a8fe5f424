#include <algorithm>
#include <cmath>

#include "backends/cpu/planner.h"
#include "runtime/support.h"

namespace sluice::cpu {
namespace {

using Rule = op::GatedDelta::Rule;

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

class GatedDelta {
 public:
  GatedDelta(Planner& planner, const op::GatedDelta& op)
      : op_(op),
        shape_(op.shape),
        channels_(shape_.channels()),
        head_{op.rule, shape_.key_dim, shape_.value_dim},
        head_floats_(head_.state_floats() + kBlockCols + (kFoldRows + planner.capacity.drafts) * head_.entry_floats()),
        gates_stride_(planner.program.info(op.gates).width),
        taps_(op.conv.size()),
        history_(planner.slot_part(&op.conv, channels_ * (shape_.conv_width - 1 + planner.capacity.drafts) * 4)),
        state_(planner.slot_part(&op, shape_.value_heads * head_floats_ * 4)),
        accepted_(planner.accepted_drafts()),
        mixed_(planner.buffer<float>(planner.capacity.rows * channels_)),
        steps_(planner.local<float>(planner.capacity.rows)),
        scratch_(planner.local<float>(head_.scratch_floats())) {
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
      frame.kernels.convolve({.x = frame[op_.qkv] + sequence.first_row * channels_ + first,
                              .taps = &taps_[first * shape_.conv_width],
                              .biases = data_or_none(op_.conv_bias, first),
                              .history = history,
                              .stride = channels_,
                              .accepted = accepted(frame, sequence),
                              .drafts = sequence.drafts,
                              .width = shape_.conv_width,
                              .rows = sequence.rows,
                              .channels = width(head),
                              .y = mixed(frame, head, index),
                              .length = length(head)});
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

  // These four count the heads of q, then k, then v.
  int width(int head) const { return head < 2 * shape_.key_heads ? shape_.key_dim : shape_.value_dim; }

  float length(int head) const {
    if (op_.rule == Rule::mamba2 || head >= 2 * shape_.key_heads) return 0;
    return head < shape_.key_heads ? 1 / std::sqrt(static_cast<float>(shape_.key_dim)) : 1;
  }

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
    const float* gates = frame[op_.gates] + first_row * gates_stride_ + head;
    for (int row = 0; row < sequence.rows; ++row) {
      const float gate = gates[row * gates_stride_];
      steps_.in(scratch)[row] =
          op_.rule == Rule::mamba2 ? softplus(gate + op_.dt_bias[head]) : 1 / (1 + std::exp(-gate));
    }
    float* state = reinterpret_cast<float*>(frame.states.at(sequence.slot, state_)) + head * head_floats_;
    if (sequence.position == 0) std::fill_n(state, head_.state_floats() + 1, 0.0F);
    int& logged = *reinterpret_cast<int*>(state + head_.state_floats());

    const int key_head = head / (shape_.value_heads / shape_.key_heads);
    const int64_t stride = int64_t{shape_.value_heads} * shape_.value_dim;
    const int64_t corner = first_row * stride + int64_t{head} * shape_.value_dim;
    Recurrence recurrence{.head = head_,
                          .state = state,
                          .log = state + head_.state_floats() + kBlockCols,
                          .logged = logged + accepted(frame, sequence),
                          .drafts = sequence.drafts,
                          .rows = sequence.rows,
                          .q = mixed(frame, key_head, index),
                          .k = mixed(frame, shape_.key_heads + key_head, index),
                          .v = mixed(frame, 2 * shape_.key_heads + head, index),
                          .steps = steps_.in(scratch),
                          .a = gates + gates_stride_ - shape_.value_heads,
                          .dt_bias = &op_.dt_bias[head],
                          .a_stride = gates_stride_,
                          .decay_rate = op_.decay_rate[head],
                          .y = frame[op_.output] + corner,
                          .stride = stride,
                          .scratch = scratch_.in(scratch)};
    if (head_.decays_by_column()) {
      const int64_t first_col = int64_t{head} * shape_.key_dim;
      recurrence.a_stride = std::ssize(op_.dt_bias);
      recurrence.a = frame[op_.decays] + first_row * recurrence.a_stride + first_col;
      recurrence.dt_bias = &op_.dt_bias[first_col];
    }
    logged = frame.kernels.recur(recurrence);

    for (int64_t row = 0; row < sequence.rows; ++row) {
      float* y = recurrence.y + row * stride;
      if (op_.rule == Rule::mamba2) {
        frame.kernels.add_scaled(recurrence.v + row * shape_.value_dim, op_.skip[head], shape_.value_dim, y);
        continue;
      }
      frame.kernels.normalise(y, op_.norm, y);
      const float* z = frame[op_.z] + corner + row * stride;
      if (op_.rule == Rule::kda) {
        frame.kernels.gate_with_sigmoid(y, z, shape_.value_dim, y);
      } else {
        frame.kernels.activate({Activation::silu, z, y, y, shape_.value_dim});
      }
    }
  }

  const op::GatedDelta& op_;
  op::GatedDelta::Shape shape_;
  int64_t channels_;
  RecurrentHead head_;
  int64_t head_floats_;  // its checkpoint, the length of its log, and the log
  int64_t gates_stride_;
  std::vector<float> taps_;  // [conv_width, channels] for each head
  CachePart history_, state_, accepted_;
  Buffer<float> mixed_;
  Local<float> steps_, scratch_;
};

}  // namespace

void plan_op(Planner& planner, const Op& op, const op::GatedDelta& delta) {
  if (delta.shape.key_dim % kBlockCols != 0 || delta.shape.value_dim % kBlockCols != 0) {
    throw Unsupported(format("{} has heads of {} x {}; the CPU kernels need multiples of {}", op.label,
                             delta.shape.value_dim, delta.shape.key_dim, kBlockCols));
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
                 tally.reads(Role::gdn_activation, shape.rows() * channels).reads(delta.gates);
                 if (delta.rule != Rule::mamba2) tally.reads(delta.z);
                 if (delta.rule == Rule::kda) tally.reads(delta.decays);
                 tally.recurs(delta).writes(delta.output);
               },
               [planned](Frame& frame) { planned->recur(frame); }});
}

}  // namespace sluice::cpu
