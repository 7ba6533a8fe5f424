#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "tensor/matrix.h"

// The coarse operations that a model is recorded into. The comments here define them; the reference back end spells
// them out.
namespace sluice {

// An activation with one row for each token of a step. Program::info gives its width and role.
struct Value {
  int id = -1;

  bool operator==(const Value&) const = default;
};

namespace op {

// x * scale / sqrt(mean(x^2) + eps). A zero-centred norm has had its 1 added to `scale`.
struct RmsNorm {
  std::vector<float> scale;
  float eps = 0;
};

// What a projection reads: a value, normalised first if there is a `norm`.
struct Operand {
  Value value;
  std::optional<RmsNorm> norm;
};

// output = the row of `table` for each token.
struct Embed {
  Matrix table;
  Value output;
};

// Projections of one input, run as one launch. Each shard keeps its own format and scales.
struct Linear {
  struct Output {
    std::vector<Matrix> shards;  // their results lie side by side in `value`
    Value value;
  };

  Operand input;
  std::vector<Output> outputs;
  std::optional<Value> residual;  // added to the only output
};

// output = silu(gate x) * (up x)
struct SwiGlu {
  Operand input;
  Matrix gate, up;
  Value output;
};

// Causal grouped-query attention over the paged cache, which it first extends with the step's keys and values.
struct Attention {
  struct Shape {
    int heads = 0;
    int kv_heads = 0;  // query head h reads KV head h / (heads / kv_heads)
    int head_dim = 0;
    bool gated = false;  // the result is multiplied by sigmoid(gate)
  };

  // A row of `qkv` holds the query heads, each followed by its gate if `gated`, then the key heads, then the value
  // heads.
  Value qkv;
  Shape shape;
  std::optional<RmsNorm> q_norm, k_norm;  // for each head, before the rotation
  // With n frequencies, dimensions j and j + n of q and k turn by position * frequencies[j]. The rest stay.
  std::vector<float> frequencies;
  float score_scale = 0;
  // An FP8 cache holds k / key_cache_scale and v / value_cache_scale.
  float key_cache_scale = 1, value_cache_scale = 1;
  Value output;

  // Only a drafter changes these.
  int first_key = 0;   // 0 or 1; earlier positions are hidden
  int window = 0;      // unless it is 0, a row sees no key this many positions before its own, or more
  bool causal = true;  // otherwise a row also sees the later rows of its sequence

  int first_visible(int position) const { return window > 0 ? std::max(first_key, position + 1 - window) : first_key; }
};

// The gated delta net (Yang, Kautz and Hatamizadeh, arXiv 2412.06464) from its convolution to its gated norm.
// For each token and value head, with a state S of [value_dim, key_dim]:
//
//   q, k, v = silu(causal depthwise convolution of qkv)
//   q = q / sqrt(sum(q^2) + 1e-6) / sqrt(key_dim),  k = k / sqrt(sum(k^2) + 1e-6)
//   S = exp(-decay_rate * softplus(a + dt_bias)) S
//   S = S + sigmoid(b) (v - S k) k^T
//   output = norm(S q) * silu(z)
struct GatedDelta {
  struct Shape {
    int key_heads = 0;
    int value_heads = 0;  // value head h reads key head h / (value_heads / key_heads)
    int key_dim = 0;
    int value_dim = 0;
    int conv_width = 0;

    constexpr int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  };

  Value qkv;    // all q, all k, all v
  Value z;      // [value_heads, value_dim]
  Value gates;  // all b, then all a
  Shape shape;
  std::vector<float> conv;        // [channels, conv_width]; the last tap multiplies the newest token
  std::vector<float> decay_rate;  // exp(A_log) of each value head
  std::vector<float> dt_bias;
  RmsNorm norm;  // over value_dim, shared by the heads
  Value output;
};

// output = residual + sum of weight * expert(x) over the top_k of softmax(router x) + sigmoid(shared_gate x) *
// shared(x) Equal scores go to the lower index.
struct Moe {
  struct Expert {
    Matrix gate, up, down;  // down(silu(gate x) * (up x))
  };

  Operand input;
  Matrix router;
  int top_k = 0;
  bool renormalise = true;  // the chosen weights are scaled to sum to 1
  std::vector<Expert> experts;
  std::optional<Expert> shared;
  std::optional<Matrix> shared_gate;  // [1, width]; without it the shared expert has weight 1
  std::optional<Value> residual;
  Value output;
};

// Logits of the rows that the step asks for, then sampling. A tied head has the name of the Embed table.
struct Head {
  Operand input;
  Matrix weight;
};

// The rest occur only in a Drafter.

// The input of multi-token prediction (MTP; DeepSeek-V3, arXiv 2412.19437):
//
//   output = token_norm(the row of `table` for the token), then hidden_norm(`hidden` of the position before)
//
// The paper files this pair under the earlier position. Under the token's, a page depends on no token beyond it and
// can be shared; rotations are relative, so nothing else changes, except that position 0 has no pair. Its `hidden`
// counts as zero, and Attention::first_key hides it.
//
// The slot's state carries `hidden`, normalised, from one step to the next. The upkeep reads that for a sequence's
// first row, and replaces it with that of the last row kept. The first pass reads it too. A later pass reads what the
// sequence's row left in `hidden`, a value that the pass before wrote after its own Join.
struct Join {
  Matrix table;  // the model's
  RmsNorm token_norm;
  Operand hidden;
  RmsNorm hidden_norm;
  Value output;
};

// Extends the cache of one of the drafter's Attention ops as that op would, and attends to nothing.
struct Store {
  Value kv;           // the key heads, then the value heads
  int attention = 0;  // index into Drafter::pass
};

}  // namespace op

struct Op {
  std::string label;  // such as "layers.3.self_attn", for plans and profiles
  std::variant<op::Embed, op::Linear, op::SwiGlu, op::Attention, op::GatedDelta, op::Moe, op::Head, op::Join, op::Store>
      kind;
};

}  // namespace sluice
