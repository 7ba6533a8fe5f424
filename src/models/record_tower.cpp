#include <algorithm>
#include <cmath>

#include "models/ends.h"
#include "nn/attention.h"
#include "nn/feed_forward.h"

namespace sluice::models {
namespace {

constexpr nn::Norm::Options kNorm{.eps = 1e-6F, .centred = true, .bias = true};

// The first half of a head's pairs turn with the patch's row, and the second with its column.
nn::Attention attention_of(const Weights& module, const Config& c) {
  nn::Attention attention(module, c, {.rotates = false, .fused = "qkv", .output = "proj"});
  attention.bias = true;
  attention.op.causal = false;
  const int pairs = attention.op.shape.head_dim / 4;
  if (4 * pairs != attention.op.shape.head_dim) c.refuse("num_heads", "a head's width must be a multiple of 4");
  const Config rope = c.is_empty("rope_parameters") ? c : c.child("rope_parameters");
  rope.choice("rope_type", {"axial", "default"});
  for (int j = 0; j < 2 * pairs; ++j) {
    attention.op.frequencies.push_back(
        static_cast<float>(std::pow(rope.positive("rope_theta", 1e4), -1.0 * (j % pairs) / pairs)));
    attention.op.axes.push_back(1 + j / pairs);
  }
  return attention;
}

// Its result is the last layer's, then those that deepstack takes.
void record_blocks(Tower& tower, const Weights& w, const Config& c) {
  const int width = c.size("hidden_size"), pixels = 3 * tower.frames * tower.patch_side * tower.patch_side;
  Program& program = tower.blocks;
  program.feature_width = pixels + width;
  const nn::Tensor patch = nn::features(program, 0, pixels, Role::linear_input);
  nn::Tensor x = nn::features(program, pixels, width, Role::residual);
  x = x + nn::Linear{w / "patch_embed.proj", width, {.bias = true}}({patch});
  std::vector<Value> results;
  for (int i = 0, depth = c.count("depth"); i < depth; ++i) {
    const Weights block = w / "blocks" / i;
    const nn::Mlp mlp{
        block / "mlp", c.size("intermediate_size"), nn::activation_of(c), true, {"", "linear_fc1", "linear_fc2"}};
    x = nn::Layer{.pre_mix = {{block / "norm1", kNorm}},
                  .mix = attention_of(block / "attn", c),
                  .pre_feed_forward = {{block / "norm2", kNorm}},
                  .feed_forward = mlp}(x);
    results.push_back(x.value);
  }
  op::Pool pool{{x.value}};
  const std::vector<int> taps = c.integers("deepstack_visual_indexes");
  for (size_t i = 0; i < taps.size(); ++i) {
    if (taps[i] <= (i > 0 ? taps[i - 1] : -1) || taps[i] >= std::ssize(results)) {
      c.refuse("deepstack_visual_indexes", "they must be layers of the tower, in order");
    }
    pool.sources.push_back(results[taps[i]]);
  }
  program.ops.push_back({"pool", std::move(pool)});
}

void record_merger(Tower& tower, const Weights& w, int patch_width, int out_width) {
  const int patches = tower.merge * tower.merge, width = patches * patch_width;
  Program& program = tower.merger;
  program.feature_width = patches * tower.blocks.pooled_width();
  op::Pool pool;
  for (int part = 0; part * width < program.feature_width; ++part) {
    const Weights module = part == 0 ? w / "merger" : w / "deepstack_merger_list" / (part - 1);
    const nn::Tensor x = nn::features(program, part * width, width, Role::residual);
    // The last layer's patches are normalised one by one, and the others' together.
    const int groups = part == 0 ? patches : 1;
    const op::Norm norm{.source = x.value,
                        .groups = std::vector(groups, width / groups),
                        .centred = true,
                        .eps = kNorm.eps,
                        .scale = nn::repeated(nn::Norm{module / "norm"}.scale({width / groups}), groups),
                        .bias = nn::repeated(nn::read_bias(module / "norm.bias", {width / groups}), groups)};
    const nn::Tensor normed = nn::evaluate({&program, width, nn::label_of(module / "norm"), norm}, Role::linear_input);
    const nn::Linear up{module / "linear_fc1", width, {.bias = true, .activation = Activation::gelu}};
    const nn::Linear down{module / "linear_fc2", out_width, {.bias = true}};
    pool.sources.push_back(evaluate(down({evaluate(up({normed}), Role::activation)})).value);
  }
  program.ops.push_back({"pool", std::move(pool)});
}

void read_preprocessing(Tower& tower, const Config& c) {
  for (const char* key : {"do_resize", "do_rescale", "do_normalize"}) {
    if (!c.flag(key, true)) c.refuse(key, "Sluice always does");
  }
  if (std::abs(255 * c.positive("rescale_factor", 1 / 255.0) - 1) > 1e-6)
    c.refuse("rescale_factor", "it must be 1/255");
  if (c.number("resample", 3) != 3) c.refuse("resample", "Sluice supports only 3, which is bicubic");
  const Config size = c.has("size") ? c.child("size") : c;
  tower.min_pixels = std::llround(c.positive("min_pixels", size.positive("shortest_edge", 1 << 16)));
  tower.max_pixels = std::llround(c.positive("max_pixels", size.positive("longest_edge", 1 << 24)));
  for (const auto& [key, channels] : {std::pair{"image_mean", &tower.mean}, {"image_std", &tower.deviation}}) {
    const std::vector<double> values = c.has(key) ? c.positives(key) : std::vector(3, 0.5);
    if (values.size() != 3) c.refuse(key, "it must have three numbers");
    std::ranges::copy(values, channels->begin());
  }
}

}  // namespace

Config preprocessing_of(const ModelFiles& files) {
  if (files.has("processor_config.json")) {
    if (const Config all = files.config("processor_config.json"); all.has("image_processor"))
      return all.child("image_processor");
  }
  return files.has("preprocessor_config.json") ? files.config("preprocessor_config.json") : Config::parse("{}", "");
}

Tower record_tower(const Source& source, const Weights& visual, const Config& preprocessing) {
  constexpr int kMostSide = 64;
  const Config c = source.top.child("vision_config")
                       .completed(R"({"hidden_act": "gelu_pytorch_tanh"})", {{"num_attention_heads", "num_heads"}});
  const auto side = [&](std::string_view key) {
    if (c.count(key) > kMostSide) c.refuse(key, "it may be at most 64");
    return c.count(key);
  };
  if (c.count("in_channels", 3) != 3) c.refuse("in_channels", "Sluice supports only 3");
  const int width = c.count("hidden_size"), out_width = source.text.size("hidden_size");
  if (c.size("out_hidden_size") != out_width)
    c.refuse("out_hidden_size", "it must be the language model's hidden_size");
  Tower tower{
      .image_token = source.top.number("image_token_id"),
      .patch_side = side("patch_size"),
      .merge = side("spatial_merge_size"),
      .frames = side("temporal_patch_size"),
      .positions = (visual / "pos_embed").matrix({c.size("num_position_embeddings"), width, MatrixUse::embedding})};
  if (tower.image_token >= source.program.vocab_size())
    source.top.refuse("image_token_id", "the model has no such token");
  if (const int64_t grid = std::llround(std::sqrt(tower.positions.rows)); grid * grid != tower.positions.rows) {
    c.refuse("num_position_embeddings", "it must be a square");
  }
  read_preprocessing(tower, preprocessing);
  record_blocks(tower, visual, c);
  record_merger(tower, visual, width, out_width);
  source.program.feature_width = tower.merger.pooled_width();
  return tower;
}

}  // namespace sluice::models
