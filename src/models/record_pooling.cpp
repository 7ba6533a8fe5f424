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

// The steps that sentence-transformers takes after the model.
void follow_modules(const ModelFiles& files, LoadFormat format, std::optional<Pooling::Rows> rows, Pooling& pooling) {
  pooling.normalised = false;
  for (const Config& module : Config::parse_list(files.read("modules.json"), files.label("modules.json"))) {
    const std::string type = module.text("type"), path = module.text("path");
    const std::string kind = type.starts_with("sentence_transformers.") ? type.substr(type.rfind('.') + 1) : "";
    if (path.find("..") != std::string::npos || path.starts_with('/'))
      module.refuse("path", "it must lie in the model's folder");
    if (kind == "Pooling") {
      pooling.rows = rows ? *rows : declared_rows(files.config(path + "/config.json"));
    } else if (kind == "Dense" && !pooling.normalised) {
      pooling.dense.push_back(declared_dense(ModelFiles(files.path() / path), pooling.width, format));
      pooling.width = static_cast<int>(pooling.dense.back().bias.size());
    } else if (kind == "Normalize") {
      pooling.normalised = true;
    } else if (kind != "Transformer" || !path.empty()) {
      module.refuse("type",
                    "Sluice supports only a Transformer in the model's folder, then Pooling, Dense and Normalize");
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

// A language model as a classifier, by vLLM's keys: its logits of a few tokens, or the second's lead over the first.
void classify_by_tokens(const Source& source, const nn::LmHead& head, const ModelFiles& files, Pooling& pooling) {
  const Config& c = source.top;
  const bool lead = c.choice("method", {"from_2_way_softmax", "no_post_processing"}) == "from_2_way_softmax";
  pooling.labels = c.texts("classifier_from_token");
  if (lead && pooling.labels.size() != 2) c.refuse("classifier_from_token", "it must name two tokens");
  if (head.soft_cap > 0) c.refuse("classifier_from_token", "this model's logits are not linear");
  const Config vocabulary = files.config("tokenizer.json").child("model").child("vocab");
  const auto [matrix, gain] = head.read(source.program);
  Pooling::Dense dense;
  for (const std::string& token : pooling.labels) {
    const int id = vocabulary.number(token, matrix.rows);
    if (id >= matrix.rows) c.refuse("classifier_from_token", token + " is not a token of this model");
    std::ranges::copy(dense_row(matrix, id), std::back_inserter(dense.weights));
  }
  nn::multiply(dense.weights, gain);
  if (lead) {
    for (int i = 0; i < matrix.cols; ++i) dense.weights[i] = dense.weights[matrix.cols + i] - dense.weights[i];
    dense.weights.resize(matrix.cols);
    pooling.labels.erase(pooling.labels.begin());
  }
  dense.bias.resize(pooling.labels.size());
  pooling.dense = {std::move(dense)};
}

void classify(const Source& source, const Trunk& trunk, const ModelFiles& files, Pooling& pooling) {
  const Config& c = source.top;
  if (trunk.head && !c.is_empty("classifier_from_token")) {
    classify_by_tokens(source, *trunk.head, files, pooling);
  } else {
    pooling.labels = labels_of(c);
    nn::Linear classifier = trunk.classifier.value_or(nn::Linear{source.root / "score"});
    classifier.width = static_cast<int>(pooling.labels.size());
    pooling.dense = {on_host(classifier, pooling.width)};
  }
  pooling.width = static_cast<int>(pooling.labels.size());
  pooling.normalised = false;
  const std::string problem = c.text("problem_type", "");
  const std::string older = c.text("sbert_ce_default_activation_function", "");
  const std::string activation =
      c.has("sentence_transformers") ? c.child("sentence_transformers").text("activation_fn", older) : older;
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
    follow_modules(files, format, rows, pooling);
  }
  if (trunk.head) trunk.head->weights.skip();
  return pooling;
}

}  // namespace sluice::models
