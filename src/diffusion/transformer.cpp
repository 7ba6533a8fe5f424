#include "diffusion/transformer.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "checkpoint/renamed.h"
#include "nn/attention.h"
#include "nn/decoder.h"
#include "tensor/float_matrix.h"

namespace sluice::diffusion {
namespace {

constexpr std::string_view kDefaults = R"({
  "num_attention_heads": 56, "attention_head_dim": 128, "hidden_size": 5376, "num_layers": 50,
  "num_refiner_layers": 2, "ffn_dim": 14336, "in_channels": 24, "audio_in_channels": 32, "patch_size": [1, 2, 2],
  "text_dim": 5120, "freq_dim": 256, "time_embed_hidden_dim": 5376, "time_embed_dim": 2688, "rope_freq_dim": 16,
  "rope_theta": 10000, "norm_eps": 1e-5, "qk_norm_eps": 1e-5, "final_norm_eps": 1e-5})";

// The rows of the program's table. A patch's token adds the bias of its projection.
constexpr Token kVideoToken = 0, kAudioToken = 1, kFirstPromptToken = 2;

// The model is recorded by MiniMax's names, which single files keep, and these are diffusers'.
std::vector<Rename> diffusers_names() {
  return {{"blocks.", "transformer_blocks."},
          {"token_refiner.transformer_", "token_refiner.refiner_"},
          {"time_embedder.proj_in", "time_embedder.linear_1"},
          {"time_embedder.proj_out", "time_embedder.linear_2"},
          {"video_patch_proj", "proj_in"},
          {"audio_patch_proj", "audio_proj_in"},
          {"condition_proj", "context_embedder"},
          {"final_layer.norm", "norm_out.norm"},
          {"final_layer.adaln_proj", "norm_out"},
          {"final_layer.video_out", "proj_out"},
          {"final_layer.audio_out", "audio_proj_out"},
          {".q_proj", ".to_q"},
          {".k_proj", ".to_k"},
          {".v_proj", ".to_v"},
          {".q_norm", ".norm_q"},
          {".k_norm", ".norm_k"},
          {".out_proj", ".to_out.0"},
          {"mlp.fc1", "ff.net.0.proj"},
          {"mlp.fc2", "ff.net.2"}};
}

Patch patch_of(const Config& config) {
  const std::vector<int> size = config.integers("patch_size");
  if (size.size() != 3 || size[0] != 1 || size[1] != size[2] || size[1] < 1 || size[1] > 16) {
    config.refuse("patch_size", "Sluice supports only [1, n, n], with n up to 16");
  }
  return {size[1], config.count("in_channels"), config.count("audio_in_channels")};
}

nn::Norm norm_of(const Weights& module, const Config& config, std::string_view eps = "norm_eps") {
  return {module, {.eps = static_cast<float>(config.positive(eps))}};
}

nn::Attention attention_of(const Weights& block, const Config& config) {
  nn::Attention attention(block / "attn", config,
                          {.qk_norm = nn::Attention::QkNorm::shared,
                           .norm = norm_of(block, config, "qk_norm_eps").options,
                           .rotates = false,
                           .output = "out_proj"});
  attention.op.causal = false;
  return attention;
}

// Time, height and width each turn a run of pairs, at the same frequencies.
nn::Attention rotating(nn::Attention attention, const Config& config) {
  const int pairs = config.count("rope_freq_dim");
  if (6 * pairs > attention.op.shape.head_dim) config.refuse("rope_freq_dim", "six times that must fit in a head");
  for (int j = 0; j < 3 * pairs; ++j) {
    const double frequency = std::pow(config.positive("rope_theta"), -1.0 * (j % pairs) / pairs);
    attention.op.frequencies.push_back(static_cast<float>(frequency));
    attention.op.axes.push_back(j / pairs);
  }
  return attention;
}

// SwiGLU with its halves in one matrix, in which MiniMax has the gate first and diffusers last.
struct FeedForward {
  Weights weights;
  int inner = 0;
  bool gate_first = false;

  nn::Branch operator()(const nn::Normed& x) const {
    const Matrix both = (weights / "fc1").matrix({2 * inner, x.width()});
    const Value gated = x.program->add_value(inner, Role::activation);
    x.program->ops.push_back({nn::label_of(weights / "fc1"),
                              op::SwiGlu{x.operand(), (weights / "gate").slice(both, gate_first ? 0 : inner, inner),
                                         (weights / "up").slice(both, gate_first ? inner : 0, inner), gated}});
    return nn::Linear{weights / "fc2", x.width()}({{x.program, gated}});
  }
};

nn::Normed modulated(const nn::Norm& norm, nn::Tensor x, const op::Norm::Modulation& modulation) {
  nn::Branch branch = norm.branch(x);
  std::get<op::Norm>(branch.op).modulation = modulation;
  return {evaluate(std::move(branch), Role::linear_input)};
}

nn::Branch gated(const Weights& label, nn::Branch result, const op::Norm::Modulation& gate) {
  const nn::Tensor x = evaluate(std::move(result));
  return {x.program, x.width(), nn::label_of(label), op::Norm{.source = x.value, .modulation = gate}};
}

}  // namespace

Transformer::Transformer(const Release& release, std::string_view overrides)
    : config_(release.config("transformer", "MiniMaxH3Transformer3DModel", overrides)
                  .completed(kDefaults, {{"head_dim", "attention_head_dim"}, {"num_hidden_layers", "num_layers"}})),
      patch_(patch_of(config_)) {
  std::unique_ptr<Checkpoint> checkpoint = release.weights("transformer", config_);
  original_ = checkpoint->has_matrix("video_patch_proj");
  // There the heads' queries, keys and values take turns, and nothing in the files says so.
  if (original_ && !release.is_single_file("transformer")) {
    fail("{} has MiniMax's own layout; name diffusers', or a single file",
         release.files("transformer").path().string());
  }
  if (!original_) checkpoint = renamed(std::move(checkpoint), diffusers_names());
  const Weights root(*checkpoint);
  modulation_ = Modulation(root, config_);
  record_refiner(root);
  record_blocks(root);
  (root / "rope.inv_freq").skip();
  checkpoint->finish();
}

void Transformer::record_refiner(const Weights& root) {
  const Config& c = config_;
  const Weights refiner = root / "token_refiner";
  refiner_.feature_width = c.size("text_dim");
  const nn::Linear input{root / "condition_proj", c.size("hidden_size"), {.bias = true}};
  nn::Tensor x = evaluate(input({nn::features(refiner_, 0, prompt_width(), Role::linear_input)}), Role::residual);
  for (int i = 0, count = c.count("num_refiner_layers"); i < count; ++i) {
    const Weights block = refiner / "blocks" / i;
    x = nn::Layer{.pre_mix = norm_of(block / "norm1", c),
                  .mix = attention_of(block, c),
                  .pre_feed_forward = norm_of(block / "norm2", c),
                  .feed_forward = FeedForward{block / "mlp", c.size("ffn_dim"), original_}}(x);
  }
  x = norm_of(refiner / "final_norm", c, "final_norm_eps").of_stream(x);
  refiner_.ops.push_back({"pool", op::Pool{{x.value}}});
}

// A row's features are zeros but for its own modality's, so every row can go through both projections.
nn::Tensor Transformer::record_inputs(const Weights& root) {
  const int width = config_.size("hidden_size");
  blocks_.feature_width = patch_.row_width();
  const nn::Tensor video = nn::features(blocks_, 0, patch_.video_width(), Role::linear_input);
  const nn::Tensor audio = nn::features(blocks_, patch_.video_width(), patch_.audio_channels, Role::linear_input);
  for (const char* name : {"video_patch_proj.bias", "audio_patch_proj.bias"}) {
    std::ranges::copy(nn::read_bias(root / name, {width}), std::back_inserter(input_biases_));
  }
  table_op_ = blocks_.ops.size();
  nn::Tensor x = nn::evaluate({&blocks_, width, "prompt", op::Embed{float_matrix("prompt", input_biases_, width)}},
                              Role::residual);
  x = x + nn::Linear{root / "video_patch_proj", width, {.use = kDelicate}}({video});
  return x + nn::Linear{root / "audio_patch_proj", width, {.use = kDelicate}}({audio});
}

void Transformer::record_blocks(const Weights& root) {
  using enum Modulation::Branch;
  const Config& c = config_;
  blocks_.condition_types = kRowTypes;
  blocks_.condition_width = modulation_.columns();
  nn::Tensor x = record_inputs(root);
  for (int i = 0, count = c.count("num_layers"); i < count; ++i) {
    const Weights block = root / "blocks" / i;
    const nn::Attention attend = rotating(attention_of(block, c), c);
    const FeedForward mlp{block / "mlp", c.size("ffn_dim"), original_};
    x = x + gated(block / "gate1", attend(modulated(norm_of(block / "norm1", c), x, modulation_.before(i, attention))),
                  modulation_.gate(i, attention));
    x = x + gated(block / "gate2", mlp(modulated(norm_of(block / "norm2", c), x, modulation_.before(i, feed_forward))),
                  modulation_.gate(i, feed_forward));
  }
  const Weights end = root / "final_layer";
  const auto head = [&](std::string_view name, int width) {
    return nn::Projection{nn::Linear{end / name, width, {.bias = true, .use = kDelicate}}.output(x.width()),
                          Role::signal};
  };
  const nn::Normed last = modulated(norm_of(end / "norm", c, "final_norm_eps"), x, modulation_.at_end());
  const std::vector<nn::Tensor> velocities =
      nn::project("heads", last, {head("video_out", patch_.video_width()), head("audio_out", patch_.audio_channels)});
  blocks_.ops.push_back({"pool", op::Pool{{velocities[0].value, velocities[1].value}}});
}

Program Transformer::program_for(const Runner& runner, std::vector<float> prompt) const {
  std::vector<float> rows = runner.run(refiner_, whole_step(std::move(prompt), prompt_width()));
  rows.insert(rows.begin(), input_biases_.begin(), input_biases_.end());
  Program program = blocks_;
  Matrix& table = std::get<op::Embed>(program.ops[table_op_].kind).table;
  table = float_matrix("prompt", std::move(rows), table.cols);
  return program;
}

Step Transformer::step_for(const Packing& packing, const Latents& latents) {
  Step step = whole_step(packing.rows());
  for (int row = 0; row < packing.rows(); ++row) {
    const RowType type = packing.types[row];
    step.tokens[row] = row < packing.first_keyframe ? kFirstPromptToken + row
                       : type == RowType::audio     ? kAudioToken
                                                    : kVideoToken;
    step.types.push_back(static_cast<uint8_t>(type));
  }
  step.coordinates = packing.coordinates;
  step.features = {{packing.first_keyframe, packing.rows() - packing.first_keyframe, latents.rows()}};
  step.pools = {{.row = packing.first_audio, .rows = packing.rows() - packing.first_audio, .each = true}};
  return step;
}

}  // namespace sluice::diffusion
