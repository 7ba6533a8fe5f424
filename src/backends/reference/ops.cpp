#include "backends/reference/ops.h"

#include <algorithm>
#include <cmath>
#include <functional>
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

Row rotate(Row x, const std::vector<float>& frequencies, int position) {
  const size_t n = frequencies.size();
  for (size_t j = 0; j < n; ++j) {
    const double angle = static_cast<double>(position) * frequencies[j];
    const double first = x[j];
    const double second = x[j + n];
    x[j] = static_cast<float>(first * std::cos(angle) - second * std::sin(angle));
    x[j + n] = static_cast<float>(second * std::cos(angle) + first * std::sin(angle));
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
    double sum = 0;
    for (int tap = 0; tap < width; ++tap) sum += double{op.conv[channel * width + tap]} * window[tap][channel];
    y[channel] = static_cast<float>(silu(sum));
  }
  window.erase(window.begin());
  return y;
}

Row unit_length(Floats x) { return scaled(x, 1 / std::sqrt(dot(x, x) + 1e-6)); }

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
  for (size_t i = 0; i < x.size(); ++i) x[i] += y[i];
  return x;
}

Row project(Weights& weights, const op::Linear::Output& output, const Row& x) {
  Row y;
  for (const Matrix& shard : output.shards) {
    const Row part = weights.multiply(shard, x);
    y.insert(y.end(), part.begin(), part.end());
  }
  return y;
}

Row swiglu(Weights& weights, const Matrix& gate, const Matrix& up, const Row& x) {
  const Row gates = weights.multiply(gate, x);
  Row y = weights.multiply(up, x);
  for (size_t i = 0; i < y.size(); ++i) y[i] = static_cast<float>(silu(gates[i]) * y[i]);
  return y;
}

Row mix_experts(Weights& weights, const op::Moe& op, const Row& x) {
  const auto run = [&](const op::Moe::Expert& expert, double weight) {
    return scaled(weights.multiply(expert.down, swiglu(weights, expert.gate, expert.up, x)), weight);
  };
  const Row scores = weights.multiply(op.router, x);
  const std::vector<double> shares = softmax(scores);
  std::vector<int> chosen = descending(scores);
  chosen.resize(op.top_k);
  double total = 0;
  for (const int expert : chosen) total += shares[expert];

  Row y(op.experts.front().down.rows);
  for (const int expert : chosen) y = add(y, run(op.experts[expert], shares[expert] / (op.renormalise ? total : 1)));
  if (op.shared) y = add(y, run(*op.shared, op.shared_gate ? sigmoid(weights.multiply(*op.shared_gate, x)[0]) : 1));
  return y;
}

KeysAndValues cache_entry(const op::Attention& op, const Row& qkv, int position) {
  const int first_key = static_cast<int>(qkv.size()) / op.shape.head_dim - 2 * op.shape.kv_heads;
  KeysAndValues entry;
  for (int head = 0; head < op.shape.kv_heads; ++head) {
    const Floats key = slice(qkv, first_key + head, op.shape.head_dim);
    const Floats value = slice(qkv, first_key + op.shape.kv_heads + head, op.shape.head_dim);
    entry.keys.push_back(rotate(normalise(key, op.k_norm), op.frequencies, position));
    entry.values.emplace_back(value.begin(), value.end());
  }
  return entry;
}

Row attend(const op::Attention& op, const Row& qkv, int position, std::span<const KeysAndValues* const> context) {
  const int dim = op.shape.head_dim;
  Row y;
  for (int head = 0; head < op.shape.heads; ++head) {
    const int kv_head = head / (op.shape.heads / op.shape.kv_heads);
    const int start = head * query_stride(op.shape);
    const Row query = rotate(normalise(slice(qkv, start, dim), op.q_norm), op.frequencies, position);
    std::vector<double> scores;
    for (const KeysAndValues* entry : context) scores.push_back(dot(query, entry->keys[kv_head]) * op.score_scale);
    const std::vector<double> shares = softmax(scores);

    std::vector<double> sum(dim);
    for (size_t t = 0; t < context.size(); ++t) {
      const Row& value = context[t]->values[kv_head];
      for (int d = 0; d < dim; ++d) sum[d] += shares[t] * value[d];
    }
    for (int d = 0; d < dim; ++d) {
      y.push_back(static_cast<float>(sum[d] * (op.shape.gated ? sigmoid(slice(qkv, start + 1, dim)[d]) : 1)));
    }
  }
  return y;
}

Row gated_delta(const op::GatedDelta& op, DeltaState& state, const Row& qkv, const Row& z, const Row& gates) {
  const op::GatedDelta::Shape& shape = op.shape;
  if (state.memory.empty()) state.memory.assign(z.size(), Row(shape.key_dim));
  const Row mixed = convolve(op, state.window, qkv);
  const Floats values = Floats(mixed).last(z.size());

  Row y;
  for (int head = 0; head < shape.value_heads; ++head) {
    const int key_head = head / (shape.value_heads / shape.key_heads);
    const Row q = scaled(unit_length(slice(mixed, key_head, shape.key_dim)), 1 / std::sqrt(shape.key_dim));
    const Row k = unit_length(slice(mixed, shape.key_heads + key_head, shape.key_dim));
    const double beta = sigmoid(gates[head]);
    const double decay = std::exp(-op.decay_rate[head] * softplus(gates[shape.value_heads + head] + op.dt_bias[head]));

    Row recalled;
    for (int i = head * shape.value_dim; i < (head + 1) * shape.value_dim; ++i) {
      Row& memory = state.memory[i];
      const double update = beta * (values[i] - decay * dot(memory, k));
      for (int j = 0; j < shape.key_dim; ++j) memory[j] = static_cast<float>(decay * memory[j] + update * k[j]);
      recalled.push_back(static_cast<float>(dot(memory, q)));
    }
    for (const float element : normalise(recalled, op.norm))
      y.push_back(static_cast<float>(element * silu(z[y.size()])));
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
