#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "checkpoint/gguf/rows.h"
#include "checkpoint/gguf/translation.h"
#include "tensor/rows.h"

namespace sluice::gguf {
namespace {

// What the converter did to a tensor.
enum class Change : uint8_t {
  none,
  norm,           // added 1, in Qwen3.5
  rotary_pairs,   // put the two dimensions of a pair side by side, in Llama
  value_rows,     // moved the value heads, which are the last rows, into tiled order
  value_scalars,  // the same with one row for each head
  value_columns,  // the same along the input
  decay,          // value_scalars, after taking -exp
};

struct Name {
  std::string_view hugging_face, own;
  Change change = Change::none;
  std::string_view fused = {};  // a tensor that may hold it instead
  int from_end = 0;             // where: at its start, or this many times its own rows before its end
};

constexpr std::array<Name, 3> kModelNames{{{"model.embed_tokens", "token_embd"},
                                           {"lm_head", "output"},
                                           {"model.norm.weight", "output_norm.weight", Change::norm}}};

// Under model.layers.N and mtp.layers.N, or under mtp itself. A matrix's own name goes on with ".weight".
constexpr std::array<Name, 34> kLayerNames{{
    {"mlp.experts.gate_proj", "ffn_gate_exps", Change::none, "ffn_gate_up_exps"},
    {"mlp.experts.up_proj", "ffn_up_exps", Change::none, "ffn_gate_up_exps", 1},
    {"mlp.experts.down_proj", "ffn_down_exps"},
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
    {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
    {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    {"input_layernorm.weight", "attn_norm.weight", Change::norm},
    {"post_attention_layernorm.weight", "post_attention_norm.weight", Change::norm, "ffn_norm.weight"},
    {"self_attn.q_proj", "attn_q", Change::rotary_pairs, "attn_qkv"},
    {"self_attn.k_proj", "attn_k", Change::rotary_pairs, "attn_qkv", 2},
    {"self_attn.v_proj", "attn_v", Change::none, "attn_qkv", 1},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm.weight", "attn_q_norm.weight", Change::norm},
    {"self_attn.k_norm.weight", "attn_k_norm.weight", Change::norm},
    {"self_attn.k_scale", "attn_k.k_scale"},
    {"self_attn.v_scale", "attn_v.v_scale"},
    {"linear_attn.in_proj_qkv", "attn_qkv", Change::value_rows, "attn_qkv_gate"},
    {"linear_attn.in_proj_z", "attn_gate", Change::value_rows, "attn_qkv_gate", 1},
    {"linear_attn.in_proj_b", "ssm_beta", Change::value_scalars, "ssm_beta_alpha"},
    {"linear_attn.in_proj_a", "ssm_alpha", Change::value_scalars, "ssm_beta_alpha", 1},
    {"linear_attn.conv1d.weight", "ssm_conv1d.weight", Change::value_rows},
    {"linear_attn.A_log", "ssm_a", Change::decay},
    {"linear_attn.dt_bias", "ssm_dt.bias", Change::value_scalars},
    {"linear_attn.norm.weight", "ssm_norm.weight"},
    {"linear_attn.out_proj", "ssm_out", Change::value_columns},
    {"fc", "nextn.eh_proj"},
    {"pre_fc_norm_embedding.weight", "nextn.enorm.weight", Change::norm},
    {"pre_fc_norm_hidden.weight", "nextn.hnorm.weight", Change::norm},
    {"norm.weight", "nextn.shared_head_norm.weight", Change::norm},
}};

// Removes `prefix`, a number and a dot from the start of `name`, if they are there.
std::optional<int> take_index(std::string_view& name, std::string_view prefix) {
  int index = 0;
  if (!name.starts_with(prefix)) return std::nullopt;
  const auto [end, error] = std::from_chars(name.data() + prefix.size(), name.data() + name.size(), index);
  if (error != std::errc() || end == name.data() + name.size()) return std::nullopt;
  name.remove_prefix(end + 1 - name.data());
  return index;
}

class GgufCheckpoint final : public Checkpoint {
 public:
  explicit GgufCheckpoint(std::shared_ptr<const File> file)
      : file_(std::move(file)),
        architecture_(file_->text("general.architecture")),
        layers_(setting("block_count") - setting("nextn_predict_layers", 0)) {}

  Matrix matrix(const std::string& module, const MatrixSpec& spec) override {
    const Place place = require(module, ".weight");
    const Tensor& tensor = *place.tensor;
    const int shares = place.fused ? std::max(place.name->from_end, 1) : 1;
    const bool rows_fit = place.fused ? tensor.rows / shares >= spec.rows : tensor.rows == spec.rows;
    if (!rows_fit || tensor.cols != spec.cols || place.expert >= tensor.count)
      wrong_shape(place, {spec.rows, spec.cols});
    Part part{.tensor = tensor,
              .first_row = place.expert * tensor.rows,
              .rows = spec.rows,
              .row_order = row_order(place.name->change, spec.rows)};
    if (place.fused && place.name->from_end > 0) part.first_row += tensor.rows - shares * spec.rows;
    if (place.name->change == Change::value_columns) part.column_order = row_order(Change::value_rows, spec.cols);
    rows_read_[place.stem + ".weight"] += spec.rows;

    Matrix matrix = matrix_of(part, file_, module);
    matrix.scale = matrix_scale(place, ".scale").value_or(1);
    const std::optional<float> input_scale = matrix_scale(place, ".input_scale");
    if (matrix.format == WeightFormat::fp8 && input_scale > 0) {
      matrix.input_rounding = InputRounding::fp8_static;
      matrix.input_scale = *input_scale;
    }
    return matrix;
  }

  std::vector<float> vector(const std::string& name, const VectorSpec& spec) override {
    const Place place = require(name, "");
    const int rows = static_cast<int>(spec.shape.front());
    const int64_t cols = std::accumulate(spec.shape.begin() + 1, spec.shape.end(), int64_t{1}, std::multiplies());
    if (elements(*place.tensor) != rows * cols) wrong_shape(place, spec.shape);
    const std::vector<float> stored = take_floats(place.stem, *place.tensor);
    const Change change = place.name->change;
    const Shuffle order = row_order(change, rows);
    std::vector<float> values(stored.size());
    for (int row = 0; row < rows; ++row) std::copy_n(&stored[order.stored(row) * cols], cols, &values[row * cols]);
    for (float& value : values) {
      if (change == Change::norm && architecture_.starts_with("qwen35")) value -= 1;
      if (change == Change::decay && value > 0) file_->refuse(place.stem, "must not be positive");
      if (change == Change::decay) value = std::log(-value);
    }
    return values;
  }

  bool has_matrix(const std::string& module) const override { return find(module, ".weight").tensor != nullptr; }

  std::optional<float> scale(const std::string& name) override {
    const Place place = find(name, "");
    if (place.tensor == nullptr) return std::nullopt;
    if (elements(*place.tensor) != 1) wrong_shape(place, {1});
    const float value = take_floats(place.stem, *place.tensor).front();
    return value > 0 ? std::optional(value) : std::nullopt;
  }

  void skip(const std::string& name) override { skips_drafter_ |= name == "mtp"; }

  void finish() const override {
    for (const auto& [name, tensor] : file_->tensors()) {
      std::string_view rest = name;
      const bool drafts = take_index(rest, "blk.").value_or(0) >= layers_;
      // A drafter may carry copies of the model's embedding and head.
      if (drafts &&
          (skips_drafter_ || rest.starts_with("nextn.embed_tokens") || rest.starts_with("nextn.shared_head_head")))
        continue;
      const auto read = rows_read_.find(name);
      if (read == rows_read_.end() && name != "rope_freqs.weight")
        file_->refuse(name, "is a tensor that no part of the model uses");
      if (read != rows_read_.end() && read->second != int64_t{tensor.rows} * tensor.count) {
        file_->refuse(name, "has another number of rows than the metadata implies");
      }
    }
  }

 private:
  struct Place {
    const Name* name = nullptr;
    std::string stem;  // the tensor's name without the suffix that was asked for
    const Tensor* tensor = nullptr;
    bool fused = false;
    int expert = 0;
  };

  static int64_t elements(const Tensor& tensor) { return int64_t{tensor.rows} * tensor.count * tensor.cols; }

  int setting(std::string_view key, std::optional<int> fallback = {}) const {
    return file_->integer(sluice::format("{}.{}", architecture_, key), fallback);
  }

  const Tensor* tensor_named(std::string_view name) const {
    const auto found = file_->tensors().find(name);
    return found == file_->tensors().end() ? nullptr : &found->second;
  }

  Place find(std::string_view name, const std::string& suffix) const {
    std::optional<int> block = take_index(name, "model.layers.");
    if (const std::optional<int> drafting = take_index(name, "mtp.layers.")) block = layers_ + *drafting;
    if (name.starts_with("mtp.")) {
      block = layers_;
      name.remove_prefix(4);
    }
    const std::optional<int> expert = take_index(name, "mlp.experts.");
    const std::string wanted = (expert ? "mlp.experts." : "") + std::string(name);
    const std::span<const Name> names = block ? std::span<const Name>(kLayerNames) : kModelNames;
    const auto entry = std::ranges::find(names, wanted, &Name::hugging_face);
    if (entry == names.end()) return {};

    const std::string prefix = block ? sluice::format("blk.{}.", *block) : "";
    Place place{.name = &*entry, .stem = prefix + std::string(entry->own), .expert = expert.value_or(0)};
    place.tensor = tensor_named(place.stem + suffix);
    if (place.tensor != nullptr || entry->fused.empty()) return place;
    const std::string fused = prefix + std::string(entry->fused);
    const Tensor* holder = tensor_named(fused + suffix);
    return holder == nullptr ? place : Place{place.name, fused, holder, true, place.expert};
  }

  Place require(const std::string& name, const std::string& suffix) const {
    Place place = find(name, suffix);
    if (place.tensor == nullptr) file_->refuse(place.name == nullptr ? name : place.stem + suffix, "is missing");
    return place;
  }

  [[noreturn]] void wrong_shape(const Place& place, const TensorShape& implied) const {
    TensorShape shape{place.tensor->rows, place.tensor->cols};
    if (place.tensor->count > 1) shape.insert(shape.begin(), place.tensor->count);
    file_->refuse(place.stem,
                  sluice::format("has shape {}, but the metadata implies {}", to_text(shape), to_text(implied)));
  }

  Shuffle row_order(Change change, int rows) const {
    Shuffle order;
    if (change == Change::rotary_pairs && architecture_ == "llama") {
      const int head_dim =
          setting("attention.key_length", setting("embedding_length") / setting("attention.head_count"));
      order = {.outer = 2, .inner = head_dim / 2};
    } else if (change >= Change::value_rows && change != Change::value_columns) {
      const int key_heads = std::max(setting("ssm.group_count"), 1);
      const int heads = std::max(setting("ssm.time_step_rank"), 1);
      const int run = change == Change::value_rows ? setting("ssm.inner_size") / heads : 1;
      order = {.first = rows - heads * run, .outer = key_heads, .inner = heads / key_heads, .run = run};
    }
    // --hf-overrides can make the model ask for other sizes than the file's.
    const int64_t period = int64_t{order.outer} * order.inner * order.run;
    if (order.first < 0 || period == 0 || (rows - order.first) % period != 0) {
      file_->refuse("the metadata", "gives other heads than the model's config");
    }
    return order;
  }

  std::vector<float> take_floats(const std::string& name, const Tensor& tensor) {
    const int rows = tensor.rows * tensor.count;
    const Matrix matrix = matrix_of({.tensor = tensor, .rows = rows}, file_, name);
    std::vector<float> values(elements(tensor));
    for (int row = 0; row < rows; ++row) dense_row(matrix, row, &values[int64_t{row} * tensor.cols]);
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      file_->refuse(name, "holds a value that is not finite, so the file is damaged; download it again");
    }
    rows_read_[name] = rows;
    return values;
  }

  // NVFP4 and FP8 have one for the tensor or for each expert.
  std::optional<float> matrix_scale(const Place& place, const std::string& suffix) {
    const std::string name = place.stem + suffix;
    const Tensor* scales = tensor_named(name);
    if (scales == nullptr) return std::nullopt;
    if (scales->format != WeightFormat::f32 || (elements(*scales) != 1 && elements(*scales) != place.tensor->count)) {
      file_->refuse(name, "must hold one F32 for each matrix");
    }
    rows_read_[name] = int64_t{scales->rows} * scales->count;
    const float value = load_float(DType::f32, scales->data, elements(*scales) == 1 ? 0 : place.expert);
    if (!std::isfinite(value)) file_->refuse(name, "is not finite, so the file is damaged; download it again");
    return value;
  }

  std::shared_ptr<const File> file_;
  std::string_view architecture_;
  int layers_;
  std::map<std::string, int64_t, std::less<>> rows_read_;
  bool skips_drafter_ = false;
};

}  // namespace

std::unique_ptr<Checkpoint> checkpoint(std::shared_ptr<const File> file) {
  return std::make_unique<GgufCheckpoint>(std::move(file));
}

}  // namespace sluice::gguf
