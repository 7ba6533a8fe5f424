#pragma once

#include <map>
#include <span>
#include <vector>

#include "runtime/ops.h"
#include "runtime/step.h"

// Each op for one token, as runtime/ops.h defines it.
namespace sluice::reference {

using Row = std::vector<float>;

// Multiplies by matrices, each of which it dequantises on first use.
class Weights {
 public:
  Row multiply(const Matrix& matrix, const Row& x);

 private:
  std::map<const Matrix*, std::vector<float>> dense_;
};

Row normalise(std::span<const float> x, const std::optional<op::RmsNorm>& norm);
Row add(Row x, const Row& y);

Row columns(const Row& x, int first, int count);
Row soft_capped(Row x, float cap);

// `factor` and `residual` are empty if the op has none.
Row general_norm(const op::Norm& op, const Row& source, const Row& factor, const Row& residual,
                 const float* conditions = nullptr);

Row project(Weights& weights, const op::Linear::Output& output, const Row& x);
Row swiglu(Weights& weights, const op::SwiGlu& op, const Row& x);
Row mix_experts(Weights& weights, const op::Moe& op, const Row& x, const Row& scores);  // without the residual

// One position of the KV cache, with a row for each KV head.
struct KeysAndValues {
  std::vector<Row> keys, values;
};

struct Place {
  int position = 0;
  std::array<double, 3> shift{};
};

// Reads the keys and values with which `qkv` ends.
KeysAndValues cache_entry(const op::Attention& op, const Row& qkv, const Place& place);

// `context` holds the entries that the token sees.
Row attend(const op::Attention& op, const Row& qkv, const Place& place, std::span<const KeysAndValues* const> context);

// The same for latent attention, whose entries here hold the keys and values that their latents expand to.
KeysAndValues cache_entry(Weights& weights, const op::LatentAttention& op, const Row& latent, int position);
Row attend(const op::LatentAttention& op, const Row& queries, int position,
           std::span<const KeysAndValues* const> context);

// Empty at the start of a sequence.
struct DeltaState {
  std::vector<Row> window;  // the latest inputs of the convolution, oldest first
  std::vector<Row> memory;  // S: a row of key_dim for each value head and value dimension
};

// Those that the op's rule lacks are empty.
struct DeltaInputs {
  Row qkv, z, gates, decays;
};

Row gated_delta(const op::GatedDelta& op, DeltaState& state, const DeltaInputs& in);

// `logits` have had their biases and penalties.
Token sample(const Row& logits, const SamplingParams& params, int position);

ScoredToken score(const Row& logits, Token token, int top_logprobs);

}  // namespace sluice::reference
