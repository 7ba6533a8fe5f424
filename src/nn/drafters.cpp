#include "nn/drafters.h"

#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/overloaded.h"
#include "nn/attention.h"
#include "nn/feed_forward.h"
#include "nn/linear.h"
#include "runtime/traffic.h"
#include "tensor/excerpt.h"

namespace sluice::nn {
namespace {

// A BPE vocabulary runs from frequent tokens to rare ones, and ends with the added ones and some padding.
constexpr int kFrequentTokens = 131072;
constexpr int kLastTokens = 1024;

const Matrix& table_of(const Program& program) { return std::get<op::Embed>(program.ops.front().kind).table; }
const op::Head& head_of(const Program& program) { return std::get<op::Head>(program.ops.back().kind); }

// The ops that `record` adds, taken out of the model's list.
template <typename Record>
std::vector<Op> set_aside(Program& program, std::string_view prefix, const Record& record) {
  std::vector<Op> ops = std::exchange(program.ops, {});
  record();
  std::swap(ops, program.ops);
  // Profiles add up the layers of a model, and must not count these among them.
  for (Op& op : ops) {
    if (op.label.starts_with("layers.")) op.label.erase(0, op.label.find('.', op.label.find('.') + 1) + 1);
    op.label.insert(0, prefix);
  }
  return ops;
}

Tensor project(Program& program, std::string label, Value input, Matrix matrix, std::optional<Value> residual = {}) {
  const int width = matrix.rows;
  return evaluate({&program, width, std::move(label), op::Linear{{input}, {{{std::move(matrix)}}}, residual}},
                  Role::residual);
}

// Fills the cache of every Attention in `pass` from `input`, through the key and value shards of the op before it.
void store(const std::vector<Op>& pass, const Normed& input) {
  Program& program = *input.program;
  for (int i = 1; i < std::ssize(pass); ++i) {
    if (!std::holds_alternative<op::Attention>(pass[i].kind)) continue;
    const op::Linear::Output& qkv = std::get<op::Linear>(pass[i - 1].kind).outputs.front();
    op::Linear::Output kv{.shards = {qkv.shards[1], qkv.shards[2]}};
    if (!qkv.bias.empty()) kv.bias.assign(qkv.bias.begin() + qkv.shards[0].rows, qkv.bias.end());
    const std::string label = pass[i].label.substr(pass[i].label.find('.') + 1);
    const Tensor stored = nn::project(label + ".kv_proj", input, {{kv, Role::attention_activation}}).front();
    program.ops.push_back({label, op::Store{stored.value, i}});
  }
}

op::Attention& newest_attention(Program& program) {
  return std::get<op::Attention>(program.ops[last_attention(program)].kind);
}

// The residual stream after each of the layers that a DFlash drafter reads.
std::vector<Value> tapped_values(const Program& program, const Config& config) {
  std::vector<Value> streams;
  for (const Op& op : program.ops) {
    if (op.label.starts_with(format("layers.{}.", streams.size()))) streams.emplace_back();
    if (op.label.starts_with("layers.")) streams.back() = outputs_of(op).front();
  }
  const int layers = static_cast<int>(streams.size());
  if (config.count("num_target_layers", layers) != layers) {
    config.refuse("num_target_layers",
                  format("the model has {} layers; use the drafter that was trained for it", layers));
  }
  const Config dflash = config.child("dflash_config");
  std::vector<int> ids = dflash.integers("target_layer_ids");
  if (ids.empty()) {
    const int count = config.count("num_hidden_layers");
    for (int i = 0; i < count; ++i) {
      ids.push_back(count == 1 ? layers / 2 : static_cast<int>(std::lrint(1 + i * (layers - 4.0) / (count - 1))));
    }
  }
  std::vector<Value> values;
  for (const int id : ids) {
    if (id < 0 || id >= layers) dflash.refuse("target_layer_ids", format("the model has {} layers", layers));
    values.push_back(streams[id]);
  }
  return values;
}

// As vLLM reads these keys: a sliding layer is causal and a full one is not, unless the config says otherwise.
void limit_view(op::Attention& attention, const Config& config, int layer) {
  const Config dflash = config.child("dflash_config");
  const std::vector<std::string> kinds = config.texts("layer_types");
  const bool slides = layer < std::ssize(kinds) && kinds[layer] == "sliding_attention";
  attention.causal = config.flag("is_causal", dflash.flag("causal", slides));
  if (!slides && !dflash.flag("use_swa", false)) return;
  attention.window = dflash.has("swa_window_size") ? dflash.size("swa_window_size") : config.size("sliding_window");
}

void coarsen(op::Moe::Expert& expert) {
  for (Matrix* matrix : {&expert.gate, &expert.up, &expert.down}) *matrix = coarsened(*matrix);
}

}  // namespace

void add_mtp(Program& program, const Mtp& mtp) {
  const op::Head head = head_of(program);
  const int width = head.weight.cols;
  const op::Join join{table_of(program), mtp.token_norm.over(width), head.input, mtp.hidden_norm.over(width)};
  const Matrix projection = mtp.join.matrix({width, 2 * width});
  const auto input = [&] {
    op::Join own = join;
    own.output = program.add_value(2 * width, Role::linear_input);
    program.ops.push_back({"join", own});
    return project(program, label_of(mtp.join), own.output, projection);
  };

  Drafter drafter;
  drafter.pass = set_aside(program, "draft.", [&] {
    const op::Operand output = mtp.norm(mtp.layer(input())).operand();
    std::get<op::Join>(program.ops.front().kind).hidden = output;
    newest_attention(program).first_key = 1;
    program.ops.push_back({"lm_head", op::Head{output, head.weight}});
  });
  const op::RmsNorm pre_mix = std::get<op::Linear>(drafter.pass[2].kind).input.norm.value();
  drafter.upkeep = set_aside(program, "upkeep.", [&] { store(drafter.pass, {input(), pre_mix}); });
  program.drafter = std::move(drafter);
}

void add_dflash(Program& program, const Weights& root, const Config& config) {
  const Matrix table = table_of(program);
  const Matrix head = head_of(program).weight;
  const int width = table.cols;
  if (!config.has("dflash_config")) config.refuse("dflash_config", "a DFlash drafter has one");
  const Config dflash = config.child("dflash_config");
  if (dflash.has("conv_kernel_size")) dflash.refuse("conv_kernel_size", "Sluice runs DFlash drafters, not DFlash2");
  if (config.size("hidden_size") != width) {
    config.refuse("hidden_size", format("the model's is {}; use the drafter that was trained for it", width));
  }
  Drafter drafter{.mask_token = dflash.size("mask_token_id"),
                  .most_drafts = std::min(dflash.count("block_size", config.count("block_size", 16)) - 1, kMaxDrafts)};
  if (*drafter.mask_token >= table.rows) dflash.refuse("mask_token_id", "the model has no such token");
  if (drafter.most_drafts == 0) config.refuse("block_size", "a block must hold a draft");
  const std::vector<Value> taps = tapped_values(program, config);

  const auto norm = Norm::Options::rms(config);
  drafter.pass = set_aside(program, "draft.", [&] {
    Tensor x{&program, program.add_value(width, Role::residual)};
    program.ops.push_back({"embed_tokens", op::Embed{table, x.value}});
    for (int i = 0, count = config.count("num_hidden_layers"); i < count; ++i) {
      const Weights l = root / "layers" / i;
      x = Layer{.pre_mix = {{l / "input_layernorm", norm}},
                .mix = Attention(l / "self_attn", config, {.qk_norm = Attention::QkNorm::shared, .norm = norm}),
                .pre_feed_forward = {{l / "post_attention_layernorm", norm}},
                .feed_forward = Mlp::from(l / "mlp", config)}(x);
      limit_view(newest_attention(program), config, i);
    }
    program.ops.push_back({"lm_head", op::Head{Norm{root / "norm", norm}(x).operand(), head}});
  });

  // The projection of the taps side by side is a sum of projections, which needs no copy of them.
  drafter.upkeep = set_aside(program, "upkeep.", [&] {
    const Matrix fc = (root / "fc").matrix({width, static_cast<int>(taps.size()) * width});
    std::optional<Value> sum;
    for (int i = 0; i < std::ssize(taps); ++i) {
      sum = project(program, format("fc.{}", i), taps[i], columns_of(fc, i * width, width), sum).value;
    }
    store(drafter.pass, Norm{root / "hidden_norm", norm}(Tensor{&program, sum.value()}));
  });
  program.drafter = std::move(drafter);
}

bool pays_to_coarsen(const Program& program) {
  constexpr int64_t kCachedBytes = 8 << 20;
  int64_t bytes = 0;
  for (const Op& op : program.drafter.value().pass) {
    for (const Matrix* matrix : matrices_of(op)) bytes += matrix->bytes();
  }
  return bytes > kCachedBytes;
}

void coarsen_drafter(Program& program) {
  Drafter& drafter = program.drafter.value();
  drafter.frequent = std::min(kFrequentTokens, program.vocab_size());
  drafter.omitted = std::max(program.vocab_size() - kFrequentTokens - kLastTokens, 0);
  const Overloaded visitor{
      [](op::Linear& linear) {
        for (Matrix& shard : linear.outputs.front().shards) shard = coarsened(shard);
      },
      [](op::SwiGlu& glu) {
        for (Matrix* matrix : {&glu.gate, &glu.up}) *matrix = coarsened(*matrix);
      },
      [](op::Moe& moe) {
        for (op::Moe::Expert& expert : moe.experts) coarsen(expert);
        if (moe.shared) coarsen(*moe.shared);
      },
      [&](op::Head& head) { head.weight = coarsened(head.weight, drafter.frequent, drafter.omitted); }, [](auto&) {}};
  for (std::vector<Op>* ops : {&drafter.pass, &drafter.upkeep}) {
    for (Op& op : *ops) std::visit(visitor, op.kind);
  }
}

}  // namespace sluice::nn
