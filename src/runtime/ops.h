#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "runtime/activation.h"
#include "runtime/taps.h"
#include "tensor/matrix.h"

// The coarse operations that a model is recorded into. The comments here define them; the reference back end spells
// them out. An empty vector of biases or the like stands for none.
namespace sluice {

class Group;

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

// output = residual + the row of `table` for each token. In the Embed that starts a program, which goes by token and
// has no residual, a row with Step::Features takes their first columns instead.
struct Embed {
  enum class By : uint8_t { token, position, type };  // position in the cache; Step::types

  Matrix table;
  Value output;
  By by = By::token;
  std::optional<Value> residual;
};

// output = residual + the columns from `first` on of the row's Step::Features, or of zeros if it has none.
struct Features {
  int first = 0;
  std::optional<Value> residual;
  Value output;
};

// Whatever works on a row by itself and is not part of a projection: LayerNorm, norms of a branch or of parts of a row,
// and gates. Each step is optional:
//
//   x = activation(source) * factor
//   in each group: x = x - mean(x) if `centred`, then x = x / sqrt(mean(x^2) + eps) * scale + bias
//   x = x * modulation.scale + modulation.shift
//   output = x + residual_gain * residual
struct Norm {
  // Adaptive norms and their gates (AdaLN-Zero; Peebles and Xie, arXiv 2212.09748). Each is the column of
  // Step::conditions that meets the first of x, and is a multiple of 4.
  struct Modulation {
    int scale = 0;
    std::optional<int> shift;
  };

  Value source;
  Activation activation = Activation::none;
  std::optional<Value> factor;
  int first_factor = 0;  // the column of `factor` that meets the first of `source`
  // Widths of neighbouring runs of columns, from the first on. Columns after the last run are not normalised.
  std::vector<int> groups;
  bool centred = false;
  float eps = 0;
  std::vector<float> scale, bias;  // for each column that is in a group
  std::optional<Value> residual;
  float residual_gain = 1;
  Value output;
  std::optional<Modulation> modulation;
};

// Projections of one input, run as one launch. Each shard keeps its own format and scales.
struct Linear {
  struct Output {
    std::vector<Matrix> shards;  // their results lie side by side in `value`
    Value value;                 // activation(results + bias)
    std::vector<float> bias;
    Activation activation = Activation::none;
  };

  Operand input;
  std::vector<Output> outputs;
  std::optional<Value> residual;  // added to the only output, which then has no activation
};

// output = activation(gate x) * (up x)
struct SwiGlu {
  Operand input;
  Matrix gate, up;
  Value output;
  Activation activation = Activation::silu;
};

// Grouped-query attention over the paged cache, which it first extends with the step's keys and values.
struct Attention {
  struct Shape {
    int heads = 0;
    int kv_heads = 0;  // query head h reads KV head h / (heads / kv_heads)
    int head_dim = 0;
    bool gated = false;  // the result is multiplied by sigmoid(gate)
  };

  // A query is multiplied by 1 + slope * ln(1 + position / period), with the quotient rounded down.
  struct QueryGrowth {
    float slope = 0;
    int period = 0;
  };

  // A row of `qkv` holds the query heads, each followed by its gate if `gated`, then the key heads, then the value
  // heads.
  Value qkv;
  Shape shape;
  std::optional<RmsNorm> q_norm, k_norm;  // for each head, before the rotation
  // With n frequencies, which may be none, dimensions j and j + n of q and k turn by position * frequencies[j]. The
  // rest stay.
  std::vector<float> frequencies;
  float score_scale = 0;
  // An FP8 cache holds k / key_cache_scale and v / value_cache_scale.
  float key_cache_scale = 1, value_cache_scale = 1;
  Value output;

  int first_key = 0;          // 0, or in a drafter 1; earlier positions are hidden
  int window = 0;             // unless it is 0, a row sees no key this many positions before its own, or more
  bool causal = true;         // otherwise a row also sees the later rows of its sequence
  bool window_pages = false;  // it has a window, and its cache lies in the pages that Step::window_pages assigns

  bool interleaved = false;  // the pairs that turn are 2j and 2j + 1
  float rotary_gain = 1;     // multiplies the dimensions that turn, of both q and k
  // If there are any, pair j turns by (position + Step::shifts[axes[j]]) * frequencies[j], or in a step that has
  // them by Step::coordinates[axes[j]] * frequencies[j]. Otherwise both are ignored.
  std::vector<uint8_t> axes;
  std::optional<QueryGrowth> query_growth;
  std::optional<RmsNorm> v_norm;  // for each head
  float soft_cap = 0;             // unless it is 0, a scaled score s becomes soft_cap * tanh(s / soft_cap)
  std::vector<float> sinks;       // for each head, one more final score, whose value is zero

  // It has no cache of its own, and uses that of this earlier op of Program::ops. That op has its own, and the same
  // kv_heads, head_dim, window, window_pages and cache scales. An encoder's layers each overwrite the cache.
  std::optional<int> cache_of;
  bool stores = true;  // otherwise it reads what is in `cache_of`, and `qkv` holds only the queries

  int first_visible(int position) const { return window > 0 ? std::max(first_key, position + 1 - window) : first_key; }
};

// Causal multi-head latent attention (MLA; DeepSeek-V2, arXiv 2405.04434). The cache holds one row for each position,
// shared by the heads: c = norm(the latent), then r = the shared key, turned. With K and V a head's rows of `expand`:
//
//   score = score_scale * (q[:key_dim] . K c + turned(q[key_dim:]) . r),  output = V (sum of softmax(score) * c)
//
// Taking q[:key_dim] through K once, instead of every c, is the absorbed form.
struct LatentAttention {
  struct Shape {
    int heads = 0;
    int key_dim = 0;
    int shared_dim = 0;
    int value_dim = 0;
    int latent_dim = 0;

    constexpr int cached() const { return latent_dim + shared_dim; }
  };

  Value queries;  // [heads, key_dim + shared_dim]
  Value latent;   // latent_dim, then shared_dim
  Shape shape;
  RmsNorm norm;
  Matrix expand;                   // [heads * (key_dim + value_dim), latent_dim]: for each head K, then V
  std::vector<float> frequencies;  // shared_dim / 2 or none, which turn as Attention's do
  bool interleaved = false;
  float score_scale = 0;
  float cache_scale = 1;  // an FP8 cache holds its rows divided by this
  Value output;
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
  enum class Rule : uint8_t {
    gdn,
    // Kimi delta attention (arXiv 2510.26692). Each column of S decays by itself: a is an element of `decays`, and
    // dt_bias is [value_heads, key_dim] too. `gates` holds only b, and output = norm(S q) * sigmoid(z).
    kda,
    // Mamba-2 (Dao and Gu, arXiv 2405.21060), whose C, B and x are q, k and v. The convolution adds conv_bias before
    // its silu, q and k are not scaled, `gates` holds only a, and there is neither z nor norm:
    //
    //   t = softplus(a + dt_bias),  S = exp(-decay_rate * t) S + t v k^T,  output = S q + skip * v
    mamba2,
  };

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

  Rule rule = Rule::gdn;
  Value decays;                  // [value_heads, key_dim]
  std::vector<float> conv_bias;  // of each channel
  std::vector<float> skip;       // of each value head
};

// With weights = softmax(router x):
//
//   output = residual + sum of weight * expert(x) over the top_k + sigmoid(shared_gate x) * shared(x)
//
// Among equals the lower index wins. A family's constant factor on the weights is in each expert's down.scale.
struct Moe {
  // down(activation(gate x) * (up x)), or if not `gated`, down(activation(up x))
  struct Expert {
    Matrix gate, up, down;
    std::vector<float> gate_bias, up_bias, down_bias;  // all three in every expert, or none at all
  };

  // Experts are ranked by weight + bias, but the bias is no part of a chosen weight.
  struct Routing {
    bool sigmoid = false;  // weights = sigmoid(router x)
    std::vector<float> bias;
    // The experts form equal groups of neighbours, and only those of the `top_groups` best can be chosen. A group
    // counts as the sum of its `group_best` highest ranks.
    int groups = 1;
    int top_groups = 1;
    int group_best = 1;  // 1 or 2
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

  // Stands for `router x`, where a router has a bias or an input of its own. `router` is then empty, and there is no
  // shared expert.
  std::optional<Value> scores;
  Routing routing;
  Activation activation = Activation::silu;  // these two hold for the shared expert too
  bool gated = true;

  // Under expert parallelism `experts` are the router's from `first_expert` on. A row's choices of others add nothing.
  int first_expert = 0;
  int absent_experts = 0;  // before and after those

  int routed_experts() const { return static_cast<int>(experts.size()) + absent_experts; }
};

// Logits of the rows that the step asks for, then sampling. A tied head has the name of the Embed table.
struct Head {
  // `weight` is this member's share of the head's `whole_rows`, and the members' logits are gathered before sampling.
  // Every share but the last has `share_rows`.
  struct Split {
    std::shared_ptr<Group> group;
    int share_rows = 0, whole_rows = 0;
  };

  Operand input;
  Matrix weight;
  float soft_cap = 0;  // unless it is 0, a logit l becomes soft_cap * tanh(l / soft_cap) before all else
  std::optional<Split> split;
};

// Ends a program in place of a Head. A row's vector is its `sources` side by side; Step::pools says which are wanted.
struct Pool {
  std::vector<Value> sources;
};

// Occurs only in one rank's part of a program: output = residual + the sum of `input` over the group.
// With a `root`, that member has the input and no output, and the others have the output alone.
struct Collective {
  std::shared_ptr<Group> group;
  std::optional<int> root;
  std::optional<Value> input, residual, output;
};

// The next three belong to convolutional networks, and their values have Role::signal. Each sees the rows of a
// sequence, back to back, as one signal of [lines, columns, channels]: a picture, or with one column a sound. A row
// holds whole lines, so a signal is resampled by making its rows wider or narrower. A sequence must come whole.

// output[y, x] = bias + residual[y, x] + the sum over i and j of weights[i, j] * input[down's source, across's source]
//
// On each axis the output has 1 / stride of the input's points.
struct Convolution {
  Value input;
  int channels = 0;  // of the input, as are the columns
  int columns = 1;
  Taps down, across;
  std::vector<float> weights;  // [outputs, down.count, across.count, channels]
  std::vector<float> bias;
  std::optional<Value> residual;
  Value output;

  int reach() const { return down.count * across.count * channels; }
  int outputs() const { return static_cast<int>(weights.size() / reach()); }
};

// Group normalisation (Wu and He, arXiv 1803.08494). A group is a run of neighbouring channels at every point:
//
//   output = silu((input - the group's mean) / sqrt(its variance + eps) * scale + bias)
struct GroupNorm {
  Value input;
  int groups = 0;
  float eps = 0;
  std::vector<float> scale, bias;  // of each channel
  Value output;
};

// BigVGAN's periodic activation, taken at twice the rate against aliasing (Lee et al., arXiv 2206.04658). In each
// channel of a signal with one column, where an index outside `input` or `s` stands for the nearest one inside:
//
//   u[n] = sum over t of up[n + kLead - 2t] * input[t]
//   s[n] = u[n] + gain * sin(frequency * u[n])^2
//   output[t] = sum over k of down[k] * s[2t + k - kLead]
struct Snake {
  static constexpr int kTaps = 12;
  static constexpr int kLead = kTaps / 2 - 1;

  Value input;
  std::array<float, kTaps> up{}, down{};
  std::vector<float> frequency, gain;  // of each channel
  Value output;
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
  std::variant<op::Embed, op::Linear, op::SwiGlu, op::Attention, op::GatedDelta, op::Moe, op::Head, op::Join, op::Store,
               op::Norm, op::LatentAttention, op::Features, op::Pool, op::Collective, op::Convolution, op::GroupNorm,
               op::Snake>
      kind;
};

}  // namespace sluice
