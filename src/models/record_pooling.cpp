#include <algorithm>
#include <iterator>

#include "base/error.h"
#include "base/format.h"
#include "models/ends.h"
#include "tensor/rows.h"

namespace sluice::models {
namespace {

Pooling::Dense on_host(const nn::Linear& linear, int cols) {
  const op::Linear::Output output = linear.output(cols);
  Pooling::Dense dense{.bias = output.bias};
  dense.bias.resize(linear.width);
  for (int row = 0; row < linear.width; ++row) {
    std::ranges::copy(dense_row(output.shards.front(), row), std::back_inserter(dense.weights));
  }
  return dense;
}

Pooling::Rows declared_rows(const Config& c) {
  using enum Pooling::Rows;
  if (!c.flag("include_prompt", true)) c.refuse("include_prompt", "Sluice pools over the whole text");
  if (c.has("pooling_mode")) {
    const std::string mode = c.choice("pooling_mode", {"mean", "cls", "lasttoken"});
    return mode == "mean" ? mean : mode == "cls" ? first : last;
  }
  for (const char* key :
       {"pooling_mode_max_tokens", "pooling_mode_mean_sqrt_len_tokens", "pooling_mode_weightedmean_tokens"}) {
    c.forbid(key);
  }
  std::optional<Pooling::Rows> rows;
  for (const auto& [key, meaning] : {std::pair{"pooling_mode_cls_token", first},
                                     {"pooling_mode_lasttoken", last},
                                     {"pooling_mode_mean_tokens", mean}}) {
    if (!c.flag(key, false)) continue;
    if (rows) c.refuse(key, "Sluice pools in one way at a time");
    rows = meaning;
  }
  return rows.value_or(mean);
}

Pooling::Dense declared_dense(const ModelFiles& module, int inputs, LoadFormat format) {
  const Config c = module.config();
  c.forbid("use_residual");
  const std::string activation =
      c.choice("activation_function", {"torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"});
  const auto checkpoint = open_checkpoint(module, c, {.dummy = format == LoadFormat::dummy});
  Pooling::Dense dense =
      on_host({Weights(*checkpoint) / "linear", c.size("out_features"), {c.flag("bias", true)}}, inputs);
  checkpoint->finish();
  dense.tanh = activation.ends_with("Tanh");
  return dense;
}

// The logits of a few tokens of a language model or, with `lead`, the second one's lead over the first.
Pooling::Dense token_logits(const Source& source, const nn::LmHead& head, const std::vector<Token>& tokens, bool lead) {
  if (head.soft_cap > 0)
    source.text.refuse("final_logit_softcapping", "Sluice scores only by logits that are not capped");
  const auto [matrix, gain] = head.read(source.program);
  Pooling::Dense dense{.bias = std::vector<float>(lead ? 1 : tokens.size())};
  for (const Token token : tokens) std::ranges::copy(dense_row(matrix, token), std::back_inserter(dense.weights));
  nn::multiply(dense.weights, gain);
  for (int i = 0; lead && i < matrix.cols; ++i) dense.weights[i] = dense.weights[matrix.cols + i] - dense.weights[i];
  dense.weights.resize(dense.bias.size() * matrix.cols);
  return dense;
}

Token token_at(const Source& source, const Config& c, std::string_view key) {
  const Token token = c.number(key);
  if (token >= source.program.vocab_size()) c.refuse(key, "the model has no such token");
  return token;
}

void score_by_logit(const Source& source, const nn::LmHead& head, const Config& module, Pooling& pooling) {
  std::vector<Token> tokens{token_at(source, module, "true_token_id")};
  if (module.has("false_token_id")) tokens.insert(tokens.begin(), token_at(source, module, "false_token_id"));
  pooling.dense = {token_logits(source, head, tokens, tokens.size() == 2)};
  pooling.labels = {"LABEL_0"};
}

// The steps that sentence-transformers takes after the model.
void follow_modules(const Source& source, const Trunk& trunk, const ModelFiles& files, LoadFormat format,
                    bool reads_rows, Pooling& pooling) {
  pooling.normalised = false;
  for (const Config& module : Config::parse_list(files.read("modules.json"), files.label("modules.json"))) {
    const std::string type = module.text("type"), path = module.text("path");
    const std::string kind = type.starts_with("sentence_transformers.") ? type.substr(type.rfind('.') + 1) : "";
    if (path.find("..") != std::string::npos || path.starts_with('/')) {
      module.refuse("path", "it must lie in the model's folder");
    }
    if (kind == "Pooling") {
      if (reads_rows) pooling.rows = declared_rows(files.config(path + "/config.json"));
    } else if (kind == "Dense" && !pooling.normalised && pooling.labels.empty()) {
      pooling.dense.push_back(declared_dense(ModelFiles(files.path() / path), pooling.width, format));
      pooling.width = static_cast<int>(pooling.dense.back().bias.size());
    } else if (kind == "LogitScore" && trunk.head && pooling.dense.empty()) {
      score_by_logit(source, *trunk.head, files.config(path + "/config.json"), pooling);
    } else if (kind == "Normalize") {
      pooling.normalised = true;
    } else if (kind != "Transformer" || !path.empty()) {
      module.refuse(
          "type",
          "Sluice supports only a Transformer in the model's folder, then Pooling, Dense and Normalize, or LogitScore");
    }
  }
}

std::vector<std::string> labels_of(const Config& c) {
  std::vector<std::string> labels;
  for (int i = 0; c.has("id2label") ? c.child("id2label").has(std::to_string(i)) : i < c.count("num_labels", 2); ++i) {
    labels.push_back(c.has("id2label") ? c.child("id2label").text(std::to_string(i)) : sluice::format("LABEL_{}", i));
  }
  if (labels.empty()) c.refuse("id2label", "it must name the labels from 0 on");
  return labels;
}

// A language model as a classifier, by vLLM's keys.
void classify_by_tokens(const Source& source, const nn::LmHead& head, const ModelFiles& files, Pooling& pooling) {
  const Config& c = source.top;
  const bool lead = c.choice("method", {"from_2_way_softmax", "no_post_processing"}) == "from_2_way_softmax";
  pooling.labels = c.texts("classifier_from_token");
  if (lead && pooling.labels.size() != 2) c.refuse("classifier_from_token", "it must name two tokens");
  const Config vocabulary = files.config("tokenizer.json").child("model").child("vocab");
  std::vector<Token> tokens;
  for (const std::string& label : pooling.labels) {
    if (!vocabulary.has(label)) c.refuse("classifier_from_token", label + " is not a token of this model");
    tokens.push_back(token_at(source, vocabulary, label));
  }
  pooling.dense = {token_logits(source, head, tokens, lead)};
  if (lead) pooling.labels.erase(pooling.labels.begin());
}

void classify(const Source& source, const Trunk& trunk, const ModelFiles& files, Pooling& pooling) {
  if (trunk.head && !source.top.is_empty("classifier_from_token")) {
    return classify_by_tokens(source, *trunk.head, files, pooling);
  }
  pooling.labels = labels_of(source.top);
  nn::Linear classifier = trunk.classifier.value_or(nn::Linear{source.root / "score"});
  classifier.width = static_cast<int>(pooling.labels.size());
  pooling.dense = {on_host(classifier, pooling.width)};
}

// What the checkpoint wants done with its labels' logits.
void read_activation(const Config& c, const ModelFiles& files, Pooling& pooling) {
  pooling.width = static_cast<int>(pooling.labels.size());
  pooling.normalised = false;
  const std::string problem = c.text("problem_type", "");
  std::string activation = c.text("sbert_ce_default_activation_function", "");
  if (c.has("sentence_transformers")) activation = c.child("sentence_transformers").text("activation_fn", activation);
  if (constexpr std::string_view kFile = "config_sentence_transformers.json"; files.has(kFile)) {
    activation = files.config(kFile).text("activation_fn", activation);
  }
  pooling.independent =
      pooling.width == 1 || problem == "multi_label_classification" || activation.ends_with("Sigmoid");
  pooling.raw_scores = activation.ends_with("Identity") || problem == "regression";
}

}  // namespace

Pooling record_pooling(const Source& source, const Trunk& trunk, const ModelFiles& files, LoadFormat format,
                       std::optional<Pooling::Rows> rows) {
  const nn::Tensor output = evaluate(trunk.output);
  source.program.ops.push_back({"pool", op::Pool{{output.value}}});
  Pooling pooling{.rows = rows.value_or(trunk.head ? Pooling::Rows::last : Pooling::Rows::first),
                  .width = output.width(),
                  .normalised = true,
                  .truncatable = source.top.flag("is_matryoshka", source.top.has("matryoshka_dimensions"))};
  if (source.classifies) {
    classify(source, trunk, files, pooling);
  } else if (files.has("modules.json")) {
    follow_modules(source, trunk, files, format, !rows, pooling);
  }
  if (!pooling.labels.empty()) read_activation(source.top, files, pooling);
  if (trunk.head) trunk.head->weights.skip();
  return pooling;
}

}  // namespace sluice::models
