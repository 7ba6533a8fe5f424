// A vision transformer, in which each latent becomes a block of pixels. Its residual stream has Role::signal.
#include <cmath>
#include <numbers>

#include "diffusion/vae/signal.h"
#include "diffusion/vae/vae.h"
#include "nn/linear.h"
#include "nn/norm.h"
#include "tensor/rows.h"

namespace sluice::diffusion::vae {
namespace {

constexpr int kAxes = 3;

// A row's features are a latent and then a 1, or are all zeros but for a 1 that picks a register. So one product stands
// for post_quant_conv, proj_in, their biases and the registers' table.
nn::Tensor embed(Program& program, const Weights& root, int channels, int registers, int width) {
  const Weights first = root / "post_quant_conv", second = root / "decoder.proj_in";
  const std::vector<float> inner_bias = nn::read_bias(first / "bias", {channels});
  const std::vector<float> outer_bias = nn::read_bias(second / "bias", {width});
  const std::vector<float> table = (root / "decoder.register_tokens").vector({{1, registers, width}, -1, 1});
  const Matrix inner = first.matrix({channels, channels}), outer = second.matrix({width, channels});
  const int features = round_up(channels + 1 + registers, 4);
  std::vector<float> weights(int64_t{width} * features);
  for (int k = 0; k < channels; ++k) {
    std::vector<float> terms = dense_row(inner, k);
    terms.push_back(inner_bias[k]);
    for (int row = 0; row < width; ++row) {
      const float factor = outer.weight(row, k);
      for (int c = 0; c <= channels; ++c) weights[row * features + c] += factor * terms[c];
    }
  }
  for (int row = 0; row < width; ++row) {
    weights[row * features + channels] += outer_bias[row];
    for (int r = 0; r < registers; ++r) weights[row * features + channels + 1 + r] = table[r * width + row];
  }
  const Signal x = convolve(second, signal_of_features(program, features, features), {.weights = std::move(weights)});
  return {x.program, x.value};
}

op::Attention attention_of(const Config& config, float eps) {
  const int heads = config.count("decoder_num_attention_heads"), dim = config.count("decoder_attention_head_dim");
  const double ratio = config.positive("decoder_rope_dim_ratio"), theta = config.positive("decoder_rope_theta");
  if (ratio > 1 || static_cast<int>(dim * ratio) % (2 * kAxes) != 0)
    config.refuse("decoder_rope_dim_ratio", "it must turn a multiple of 6 of a head's dimensions");
  const op::RmsNorm plain{std::vector<float>(dim, 1), eps};
  op::Attention attention{.shape = {heads, heads, dim},
                          .q_norm = plain,
                          .k_norm = plain,
                          .score_scale = 1 / std::sqrt(static_cast<float>(dim)),
                          .causal = false};
  const int pairs = static_cast<int>(dim * ratio) / (2 * kAxes);  // of an axis
  for (int j = 0; j < kAxes * pairs; ++j) {
    attention.frequencies.push_back(
        static_cast<float>(2 * std::numbers::pi * std::pow(theta, -1.0 * (j % pairs) / pairs)));
    attention.axes.push_back(j / pairs);
  }
  return attention;
}

class Blocks {
 public:
  Blocks(const Config& config, std::vector<float>& gates)
      : eps_(static_cast<float>(config.positive("decoder_norm_eps"))),
        attention_(attention_of(config, eps_)),
        expansion_(config.count("decoder_ffn_mult")),
        gates_(gates) {
    if (width() > 4 * Config::kMaxCount) config.refuse("decoder_num_attention_heads", "that is too wide a decoder");
  }

  int width() const { return attention_.shape.heads * attention_.shape.head_dim; }

  nn::Tensor operator()(const Weights& block, nn::Tensor x) {
    const nn::Tensor mixed = attend(block / "attn", normalise(block / "norm1", x));
    x = add_scaled(x, block / "attn.to_out.0", block / "scale1", mixed);
    const nn::Tensor inner = gated_unit(block / "ff.net.0.proj", normalise(block / "norm2", x));
    return add_scaled(x, block / "ff.net.2", block / "scale2", inner);
  }

  nn::Normed normalise(const Weights& module, nn::Tensor x, bool centred = false) const {
    return {
        evaluate(nn::Norm{module, {.eps = eps_, .centred = centred, .bias = centred}}.branch(x), Role::linear_input)};
  }

 private:
  nn::Tensor attend(const Weights& module, const nn::Normed& x) {
    Program& program = *x.program;
    op::Linear::Output qkv = nn::merged(module, "to_qkv", {{"to_q", width()}, {"to_k", width()}, {"to_v", width()}},
                                        width(), {.bias = true});
    attention_.qkv =
        nn::project(nn::label_of(module / "to_qkv"), x, {{std::move(qkv), Role::attention_activation}}).front().value;
    attention_.output = program.add_value(width(), Role::linear_input);
    program.ops.push_back({nn::label_of(module), attention_});
    attention_.cache_of = attention_.cache_of.value_or(program.ops.size() - 1);
    return {&program, attention_.output};
  }

  // The gate is the second half.
  nn::Tensor gated_unit(const Weights& module, const nn::Normed& x) const {
    const int inner = expansion_ * width();
    const op::Linear::Output both = nn::Linear{module, 2 * inner, {.bias = true}}.output(width());
    const auto half = [&](int index) {
      const auto bias = both.bias.begin() + index * inner;
      return nn::Projection{
          {.shards = {(module / index).slice(both.shards.front(), index * inner, inner)}, .bias = {bias, bias + inner}},
          Role::activation};
    };
    const std::vector<nn::Tensor> halves = nn::project(nn::label_of(module), x, {half(0), half(1)});
    return nn::gate(nn::label_of(module / "gate"), Activation::silu, halves[1], halves[0]);
  }

  // x + scale * projection(input). The sum's modulation applies both the scale and the projection's bias.
  nn::Tensor add_scaled(nn::Tensor x, const Weights& projection, const Weights& scale, nn::Tensor input) {
    const std::vector<float> factors = scale.vector({{width()}, 0.05F, 0.2F});
    const std::vector<float> bias = nn::read_bias(projection / "bias", {width()});
    const auto first = static_cast<int>(gates_.size());
    gates_.insert(gates_.end(), factors.begin(), factors.end());
    for (int i = 0; i < width(); ++i) gates_.push_back(factors[i] * bias[i]);
    const op::Norm sum{.source = evaluate(nn::Linear{projection, width()}({input})).value,
                       .residual = x.value,
                       .modulation = op::Norm::Modulation{first, first + width()}};
    return nn::evaluate({x.program, width(), nn::label_of(scale), sum}, Role::signal);
  }

  float eps_;
  op::Attention attention_;  // of the newest block
  int expansion_;
  std::vector<float>& gates_;
};

}  // namespace

VideoDecoder::VideoDecoder(Checkpoint& checkpoint, const Config& config)
    : shape_(config), scale_(config, shape_.channels), registers_(config.count("decoder_num_register_tokens")) {
  const Weights root(checkpoint), decoder = root / "decoder";
  Blocks blocks(config, gates_);
  nn::Tensor x = embed(program_, root, shape_.channels, registers_, blocks.width());
  for (int i = 0; i < config.count("decoder_num_layers"); ++i) x = blocks(decoder / "transformer_blocks" / i, x);
  const nn::Linear last{
      decoder / "proj_out", image::kChannels * shape_.depth * shape_.side * shape_.side, {.bias = true}};
  x = evaluate(last(blocks.normalise(decoder / "norm_out", x, /*centred=*/true)), Role::signal);
  program_.ops.push_back({"pool", op::Pool{{x.value}}});
  program_.condition_types = 1;
  program_.condition_width = static_cast<int>(gates_.size());
  for (const char* part : {"encoder", "quant_conv"}) (root / part).skip();
  checkpoint.finish();
}

}  // namespace sluice::diffusion::vae
