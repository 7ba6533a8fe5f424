#include "backends/reference/ops.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>

#include "tensor/rows.h"

namespace sluice::reference {
namespace {

using Floats = std::span<const float>;

double dot(Floats x, Floats y) {
  return std::transform_reduce(x.begin(), x.end(), y.begin(), 0.0, std::plus{}, std::multiplies<double>{});
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double silu(double x) { return x * sigmoid(x); }
double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

double soft_capped(double x, double cap) { return cap > 0 ? cap * std::tanh(x / cap) : x; }

double activate(Activation activation, double x) {
  switch (activation) {
    case Activation::silu: return silu(x);
    case Activation::gelu: return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::relu: return std::max(x, 0.0);
    case Activation::relu2: return x > 0 ? x * x : 0;
    case Activation::tanh: return std::tanh(x);
    default: return x;
  }
}

Row activated(Activation activation, Row x) {
  for (float& element : x) element = static_cast<float>(activate(activation, element));
  return x;
}

Row gated(Activation activation, const Row& gate, Row up) {
  for (size_t i = 0; i < up.size(); ++i) {
    if (activation == Activation::clamped_swiglu) {
      const double g = std::min(gate[i], kSwigluLimit);
      up[i] = static_cast<float>(g * sigmoid(kSwigluSlope * g) * (1 + std::clamp(up[i], -kSwigluLimit, kSwigluLimit)));
    } else {
      up[i] = static_cast<float>(activate(activation, gate[i]) * up[i]);
    }
  }
  return up;
}

Row joined(Row x, Floats y) {
  x.insert(x.end(), y.begin(), y.end());
  return x;
}

// The `index`th run of `width` elements.
Floats slice(Floats x, int index, int width) { return x.subspan(static_cast<size_t>(index) * width, width); }

Row scaled(Floats x, double factor) {
  Row y;
  for (const float element : x) y.push_back(static_cast<float>(element * factor));
  return y;
}

template <typename T>
double log_sum_exp(const std::vector<T>& x) {
  const double largest = *std::ranges::max_element(x);
  double sum = 0;
  for (const double element : x) sum += std::exp(element - largest);
  return largest + std::log(sum);
}

template <typename T>
std::vector<double> softmax(const std::vector<T>& x) {
  const double normaliser = log_sum_exp(x);
  std::vector<double> y(x.size());
  for (size_t i = 0; i < x.size(); ++i) y[i] = std::exp(x[i] - normaliser);
  return y;
}

// Indices from the largest element to the smallest, the lowest first among equals.
std::vector<int> descending(const Row& x) {
  std::vector<int> order(x.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return x[a] > x[b]; });
  return order;
}

// `Op` is either kind of attention.
template <typename Op>
Row rotate(Row x, const Op& op, const Place& place, const std::vector<uint8_t>& axes = {}, double gain = 1) {
  const size_t n = op.frequencies.size();
  for (size_t j = 0; j < n; ++j) {
    const double angle = (place.position + (axes.empty() ? 0 : place.shift[axes[j]])) * double{op.frequencies[j]};
    float& first = x[op.interleaved ? 2 * j : j];
    float& second = x[op.interleaved ? 2 * j + 1 : j + n];
    const double turned = first * std::cos(angle) - second * std::sin(angle);
    second = static_cast<float>(gain * (second * std::cos(angle) + first * std::sin(angle)));
    first = static_cast<float>(gain * turned);
  }
  return x;
}

// How many runs of head_dim each query head takes in a row of qkv.
int query_stride(const op::Attention::Shape& shape) { return shape.gated ? 2 : 1; }

Row convolve(const op::GatedDelta& op, std::vector<Row>& window, const Row& x) {
  const int width = op.shape.conv_width;
  if (window.empty()) window.assign(width - 1, Row(x.size()));
  window.push_back(x);
  Row y(x.size());
  for (size_t channel = 0; channel < x.size(); ++channel) {
    double sum = op.conv_bias.empty() ? 0 : op.conv_bias[channel];
    for (int tap = 0; tap < width; ++tap) sum += double{op.conv[channel * width + tap]} * window[tap][channel];
    y[channel] = static_cast<float>(silu(sum));
  }
  window.erase(window.begin());
  return y;
}

Row unit_length(Floats x) { return scaled(x, 1 / std::sqrt(dot(x, x) + 1e-6)); }

// The mean of one head's values, weighted by the softmax of their `scores` and of any more that follow those.
Row weighted_values(const std::vector<double>& scores, std::span<const KeysAndValues* const> context, int head) {
  const std::vector<double> shares = softmax(scores);
  std::vector<double> sum(context.front()->values[head].size());
  for (size_t t = 0; t < context.size(); ++t) {
    const Row& value = context[t]->values[head];
    for (size_t d = 0; d < sum.size(); ++d) sum[d] += shares[t] * value[d];
  }
  return {sum.begin(), sum.end()};
}

std::vector<int> choose_experts(const op::Moe& op, const Row& scores, const std::vector<double>& weights) {
  const op::Moe::Routing& routing = op.routing;
  // Weights may round to the same float where scores do not.
  const bool plain = routing.bias.empty() && (routing.groups == 1 || routing.group_best == 1);
  const Row ranks = plain ? scores : add({weights.begin(), weights.end()}, routing.bias);
  const int size = static_cast<int>(ranks.size()) / routing.groups;
  Row totals;
  for (int group = 0; group < routing.groups; ++group) {
    Row members = columns(ranks, group * size, size);
    std::ranges::sort(members, std::greater{});
    totals.push_back(std::reduce(members.begin(), members.begin() + std::min(routing.group_best, size)));
  }
  std::vector<int> open = descending(totals);
  open.resize(routing.top_groups);
  std::vector<int> chosen = descending(ranks);
  std::erase_if(chosen, [&](int expert) { return std::ranges::count(open, expert / size) == 0; });
  chosen.resize(op.top_k);
  return chosen;
}

Row run_expert(Weights& weights, const op::Moe& op, const op::Moe::Expert& expert, const Row& x) {
  const Row up = add(weights.multiply(expert.up, x), expert.up_bias);
  const Row inner = op.gated ? gated(op.activation, add(weights.multiply(expert.gate, x), expert.gate_bias), up)
                             : activated(op.activation, up);
  return add(weights.multiply(expert.down, inner), expert.down_bias);
}

// One head of Mamba-2. `memory` holds its rows of S.
Row selective_scan(const op::GatedDelta& op, std::span<Row> memory, int head, std::array<Floats, 3> qkv, double a) {
  const auto [q, k, v] = qkv;
  const double step = softplus(a + op.dt_bias[head]), decay = std::exp(-op.decay_rate[head] * step);
  Row y;
  for (size_t i = 0; i < v.size(); ++i) {
    for (size_t j = 0; j < k.size(); ++j) memory[i][j] = static_cast<float>(decay * memory[i][j] + step * v[i] * k[j]);
    y.push_back(static_cast<float>(dot(memory[i], q) + double{op.skip[head]} * v[i]));
  }
  return y;
}

// The same for the two delta rules.
Row delta_rule(const op::GatedDelta& op, std::span<Row> memory, int head, std::array<Floats, 3> qkv,
               const DeltaInputs& in) {
  const op::GatedDelta::Shape& shape = op.shape;
  const bool kda = op.rule == op::GatedDelta::Rule::kda;
  const Row q = scaled(unit_length(qkv[0]), 1 / std::sqrt(shape.key_dim));
  const Row k = unit_length(qkv[1]);
  std::vector<double> decays;
  for (int j = head * shape.key_dim; j < (head + 1) * shape.key_dim; ++j) {
    const double a = kda ? in.decays[j] + op.dt_bias[j] : in.gates[shape.value_heads + head] + op.dt_bias[head];
    decays.push_back(std::exp(-op.decay_rate[head] * softplus(a)));
  }
  Row recalled;
  for (int i = 0; i < shape.value_dim; ++i) {
    Row& row = memory[i];
    double known = 0;
    for (int j = 0; j < shape.key_dim; ++j) known += decays[j] * row[j] * k[j];
    const double update = sigmoid(in.gates[head]) * (qkv[2][i] - known);
    for (int j = 0; j < shape.key_dim; ++j) row[j] = static_cast<float>(decays[j] * row[j] + update * k[j]);
    recalled.push_back(static_cast<float>(dot(row, q)));
  }
  Row y = normalise(recalled, op.norm);
  const Floats z = slice(in.z, head, shape.value_dim);
  for (size_t i = 0; i < y.size(); ++i) y[i] = static_cast<float>(y[i] * (kda ? sigmoid(z[i]) : silu(z[i])));
  return y;
}

}  // namespace

Row Weights::multiply(const Matrix& matrix, const Row& x) {
  std::vector<float>& dense = dense_[&matrix];
  if (dense.empty()) {
    dense.reserve(static_cast<size_t>(matrix.rows) * matrix.cols);
    for (int r = 0; r < matrix.rows; ++r) {
      const Row row = dense_row(matrix, r);
      dense.insert(dense.end(), row.begin(), row.end());
    }
  }
  Row y(matrix.rows);
  for (int r = 0; r < matrix.rows; ++r) y[r] = static_cast<float>(dot(slice(dense, r, matrix.cols), x));
  return y;
}

Row normalise(Floats x, const std::optional<op::RmsNorm>& norm) {
  if (!norm) return {x.begin(), x.end()};
  Row y = scaled(x, 1 / std::sqrt(dot(x, x) / static_cast<double>(x.size()) + norm->eps));
  for (size_t i = 0; i < y.size(); ++i) y[i] *= norm->scale[i];
  return y;
}

Row add(Row x, const Row& y) {
  for (size_t i = 0; i < y.size(); ++i) x[i] += y[i];
  return x;
}

Row columns(const Row& x, int first, int count) { return {x.begin() + first, x.begin() + first + count}; }

Row soft_capped(Row x, float cap) {
  for (float& element : x) element = static_cast<float>(soft_capped(element, cap));
  return x;
}

Row general_norm(const op::Norm& op, const Row& source, const Row& factor, const Row& residual,
                 const float* conditions) {
  Row x = activated(op.activation, source);
  for (size_t i = 0; op.factor && i < x.size(); ++i) x[i] *= factor[op.first_factor + i];
  int first = 0;
  for (const int width : op.groups) {
    const Floats group = Floats(x).subspan(first, width);
    const double mean = op.centred ? std::reduce(group.begin(), group.end(), 0.0) / width : 0;
    double squares = 0;
    for (const double element : group) squares += (element - mean) * (element - mean);
    const double deviation = std::sqrt(squares / width + op.eps);
    for (int i = first; i < first + width; ++i) x[i] = static_cast<float>((x[i] - mean) / deviation * op.scale[i]);
    first += width;
  }
  x = add(x, op.bias);
  for (size_t i = 0; op.modulation && i < x.size(); ++i) {
    x[i] *= conditions[op.modulation->scale + i];
    if (op.modulation->shift) x[i] += conditions[*op.modulation->shift + i];
  }
  return add(x, scaled(residual, op.residual_gain));
}

Row project(Weights& weights, const op::Linear::Output& output, const Row& x) {
  Row y;
  for (const Matrix& shard : output.shards) y = joined(std::move(y), weights.multiply(shard, x));
  return activated(output.activation, add(y, output.bias));
}

Row swiglu(Weights& weights, const op::SwiGlu& op, const Row& x) {
  return gated(op.activation, weights.multiply(op.gate, x), weights.multiply(op.up, x));
}

Row mix_experts(Weights& weights, const op::Moe& op, const Row& x, const Row& scores) {
  std::vector<double> shares = softmax(scores);
  if (op.routing.sigmoid) std::ranges::transform(scores, shares.begin(), sigmoid);
  const std::vector<int> chosen = choose_experts(op, scores, shares);
  double total = 0;
  for (const int expert : chosen) total += shares[expert];

  Row y(op.experts.front().down.rows);
  for (const int expert : chosen) {
    const int own = expert - op.first_expert;
    if (own < 0 || own >= std::ssize(op.experts)) continue;
    y = add(y, scaled(run_expert(weights, op, op.experts[own], x), shares[expert] / (op.renormalise ? total : 1)));
  }
  if (!op.shared) return y;
  const double share = op.shared_gate ? sigmoid(weights.multiply(*op.shared_gate, x)[0]) : 1;
  return add(y, scaled(run_expert(weights, op, *op.shared, x), share));
}

KeysAndValues cache_entry(const op::Attention& op, const Row& qkv, const Place& place) {
  const int first_key = static_cast<int>(qkv.size()) / op.shape.head_dim - 2 * op.shape.kv_heads;
  KeysAndValues entry;
  for (int head = 0; head < op.shape.kv_heads; ++head) {
    const Floats key = slice(qkv, first_key + head, op.shape.head_dim);
    const Floats value = slice(qkv, first_key + op.shape.kv_heads + head, op.shape.head_dim);
    entry.keys.push_back(rotate(normalise(key, op.k_norm), op, place, op.axes, op.rotary_gain));
    entry.values.push_back(normalise(value, op.v_norm));
  }
  return entry;
}

Row attend(const op::Attention& op, const Row& qkv, const Place& place, std::span<const KeysAndValues* const> context) {
  const int dim = op.shape.head_dim;
  const int periods = op.query_growth ? place.position / op.query_growth->period : 0;
  const double scale = op.score_scale * (op.query_growth ? 1 + op.query_growth->slope * std::log1p(periods) : 1);
  Row y;
  for (int head = 0; head < op.shape.heads; ++head) {
    const int kv_head = head / (op.shape.heads / op.shape.kv_heads);
    const int start = head * query_stride(op.shape);
    const Row query = rotate(normalise(slice(qkv, start, dim), op.q_norm), op, place, op.axes, op.rotary_gain);
    std::vector<double> scores;
    for (const KeysAndValues* entry : context) {
      scores.push_back(soft_capped(dot(query, entry->keys[kv_head]) * scale, op.soft_cap));
    }
    if (!op.sinks.empty()) scores.push_back(op.sinks[head]);
    const Row mean = weighted_values(scores, context, kv_head);
    for (int d = 0; d < dim; ++d) {
      y.push_back(static_cast<float>(mean[d] * (op.shape.gated ? sigmoid(slice(qkv, start + 1, dim)[d]) : 1)));
    }
  }
  return y;
}

KeysAndValues cache_entry(Weights& weights, const op::LatentAttention& op, const Row& latent, int position) {
  const op::LatentAttention::Shape& shape = op.shape;
  const Row expanded = weights.multiply(op.expand, normalise(columns(latent, 0, shape.latent_dim), op.norm));
  const Row shared = rotate(columns(latent, shape.latent_dim, shape.shared_dim), op, {position});
  KeysAndValues entry;
  for (int head = 0; head < shape.heads; ++head) {
    const int first = head * (shape.key_dim + shape.value_dim);
    entry.keys.push_back(joined(columns(expanded, first, shape.key_dim), shared));
    entry.values.push_back(columns(expanded, first + shape.key_dim, shape.value_dim));
  }
  return entry;
}

Row attend(const op::LatentAttention& op, const Row& queries, int position,
           std::span<const KeysAndValues* const> context) {
  const op::LatentAttention::Shape& shape = op.shape;
  Row y;
  for (int head = 0; head < shape.heads; ++head) {
    const int first = head * (shape.key_dim + shape.shared_dim);
    const Row query = joined(columns(queries, first, shape.key_dim),
                             rotate(columns(queries, first + shape.key_dim, shape.shared_dim), op, {position}));
    std::vector<double> scores;
    for (const KeysAndValues* entry : context) scores.push_back(dot(query, entry->keys[head]) * op.score_scale);
    y = joined(std::move(y), weighted_values(scores, context, head));
  }
  return y;
}

Row gated_delta(const op::GatedDelta& op, DeltaState& state, const DeltaInputs& in) {
  const op::GatedDelta::Shape& shape = op.shape;
  const size_t width = static_cast<size_t>(shape.value_heads) * shape.value_dim;
  if (state.memory.empty()) state.memory.assign(width, Row(shape.key_dim));
  const Row mixed = convolve(op, state.window, in.qkv);

  Row y;
  for (int head = 0; head < shape.value_heads; ++head) {
    const int key_head = head / (shape.value_heads / shape.key_heads);
    const std::array qkv{slice(mixed, key_head, shape.key_dim), slice(mixed, shape.key_heads + key_head, shape.key_dim),
                         slice(Floats(mixed).last(width), head, shape.value_dim)};
    const std::span memory = std::span(state.memory).subspan(y.size(), shape.value_dim);
    const Row part = op.rule == op::GatedDelta::Rule::mamba2 ? selective_scan(op, memory, head, qkv, in.gates[head])
                                                             : delta_rule(op, memory, head, qkv, in);
    y = joined(std::move(y), part);
  }
  return y;
}

Token sample(const Row& logits, const SamplingParams& params, int position) {
  std::vector<Token> alive = descending(logits);
  const double largest = logits[alive.front()];
  if (params.temperature == 0 || std::isinf(largest)) return alive.front();
  const auto tempered = [&](Token token) { return (logits[token] - largest) / params.temperature; };

  std::erase_if(alive, [&](Token token) { return std::exp(tempered(token)) < params.min_p; });
  if (params.top_k > 0 && params.top_k < std::ssize(alive)) {
    const float least = logits[alive[params.top_k - 1]];
    std::erase_if(alive, [&](Token token) { return logits[token] < least; });
  }
  if (params.top_p < 1) {
    double total = 0;
    for (const Token token : alive) total += std::exp(tempered(token));
    double held = 0;
    for (size_t i = 0; i < alive.size(); ++i) {
      if (i > 0 && logits[alive[i]] < logits[alive[i - 1]] && held >= params.top_p * total) {
        alive.resize(i);
        break;
      }
      held += std::exp(tempered(alive[i]));
    }
  }

  std::vector<double> keys(alive.size());
  for (size_t i = 0; i < alive.size(); ++i)
    keys[i] = tempered(alive[i]) + gumbel_noise(params.seed, position, alive[i]);
  return alive[std::ranges::max_element(keys) - keys.begin()];
}

ScoredToken score(const Row& logits, Token token, int top_logprobs) {
  const double normaliser = log_sum_exp(logits);
  const auto logprob = [&](Token of) { return static_cast<float>(logits[of] - normaliser); };
  const auto larger = std::ranges::count_if(logits, [&](float logit) { return logit > logits[token]; });
  ScoredToken scored{.token = token, .logprob = logprob(token), .rank = 1 + static_cast<int>(larger)};
  if (top_logprobs == 0) return scored;
  for (const Token likely : descending(logits)) {
    if (std::ssize(scored.top) < top_logprobs) scored.top.push_back({likely, logprob(likely)});
  }
  return scored;
}

}  // namespace sluice::reference
