#include "nn/latent_attention.h"

#include <cmath>

#include "nn/linear.h"
#include "nn/norm.h"
#include "nn/rope.h"

namespace sluice::nn {
namespace {

// The inner norms do not follow rms_norm_eps.
constexpr Norm::Options kInnerNorm{.eps = 1e-6F};

// Multiplies the shared key, and with it the rotated part's share of every score.
void lengthen_shared_key(const Weights& module, op::Linear::Output& latent, int latent_dim, float gain) {
  const Matrix whole = latent.shards.front();
  latent.shards = {(module / "latent").slice(whole, 0, latent_dim),
                   (module / "key").slice(whole, latent_dim, whole.rows - latent_dim)};
  latent.shards.back().scale *= gain;
  for (size_t row = latent_dim; row < latent.bias.size(); ++row) latent.bias[row] *= gain;
}

}  // namespace

Branch LatentAttention::operator()(const Normed& x) const {
  const op::LatentAttention::Shape shape{.heads = config.count("num_attention_heads"),
                                         .key_dim = config.count("qk_nope_head_dim"),
                                         .shared_dim = config.count("qk_rope_head_dim"),
                                         .value_dim = config.count("v_head_dim"),
                                         .latent_dim = config.count("kv_lora_rank")};
  if (config.count("num_key_value_heads", shape.heads) != shape.heads) {
    config.refuse("num_key_value_heads", "latent attention needs it to equal num_attention_heads");
  }
  const Linear::Options outer{.bias = config.flag("attention_bias", false)};
  const int query_dim = shape.key_dim + shape.shared_dim;
  const Rope rope = rotates ? Rope::from(config, shape.shared_dim, {}) : Rope{};
  if (rotates && 2 * std::ssize(rope.frequencies) != shape.shared_dim) {
    config.refuse("partial_rotary_factor", "latent attention rotates all of qk_rope_head_dim");
  }

  const Linear to_latent{weights / "kv_a_proj_with_mqa", shape.cached(), outer};
  op::Linear::Output latent = to_latent.output(x.width());
  if (rope.gain != 1) lengthen_shared_key(to_latent.weights, latent, shape.latent_dim, rope.gain);
  const bool low_rank = config.has("q_lora_rank");
  const Linear to_queries{weights / (low_rank ? "q_b_proj" : "q_proj"), shape.heads * query_dim};
  const Linear first = low_rank ? Linear{weights / "q_a_proj", config.size("q_lora_rank"), outer} : to_queries;
  std::vector<Tensor> inputs =
      project(label_of(weights / "qkv_proj"), x,
              {{first.output(x.width()), low_rank ? Role::linear_output : Role::attention_activation},
               {std::move(latent), Role::attention_activation}});
  if (low_rank) {
    inputs[0] =
        evaluate(to_queries(Norm{weights / "q_a_layernorm", kInnerNorm}(inputs[0])), Role::attention_activation);
  }

  Program& program = *x.program;
  const Value mixed = program.add_value(shape.heads * shape.value_dim, Role::linear_input);
  program.ops.push_back(
      {label_of(weights),
       op::LatentAttention{
           .queries = inputs[0].value,
           .latent = inputs[1].value,
           .shape = shape,
           .norm = Norm{weights / "kv_a_layernorm", kInnerNorm}.over(shape.latent_dim),
           .expand =
               (weights / "kv_b_proj").matrix({shape.heads * (shape.key_dim + shape.value_dim), shape.latent_dim}),
           .frequencies = rope.frequencies,
           .interleaved = config.flag("rope_interleave", true),
           .score_scale = rope.score_gain / std::sqrt(static_cast<float>(query_dim)),
           .cache_scale = weights.cache_scales().key,
           .output = mixed}});
  return Linear{weights / "o_proj", x.width(), outer}({{&program, mixed}});
}

}  // namespace sluice::nn
