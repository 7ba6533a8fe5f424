#include "checkpoint/gguf/projector.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/gguf/metadata.h"
#include "checkpoint/gguf/releases.h"
#include "checkpoint/gguf/translation.h"
#include "checkpoint/renamed.h"
#include "tensor/float_matrix.h"

namespace sluice::gguf {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTower = "model.visual.";

// Of the other layers' mergers, which a file numbers by those layers.
std::string deepstack_name(std::string name, const std::vector<int>& taps) {
  for (size_t i = 0; i < taps.size(); ++i) {
    const std::string merger = sluice::format("{}deepstack_merger_list.{}.", kTower, i);
    if (name.starts_with(merger)) name.replace(0, merger.size(), sluice::format("v.deepstack.{}.", taps[i]));
  }
  return name;
}

std::vector<Rename> stored_names() {
  return {{"model.visual.blocks", "v.blk"},
          {"model.visual.patch_embed.proj", "v.patch_embd"},
          {"model.visual.pos_embed", "v.position_embd"},
          {"model.visual.merger.norm", "v.post_ln"},
          {"model.visual.merger.linear_fc1", "mm.0"},
          {"model.visual.merger.linear_fc2", "mm.2"},
          {"attn.qkv", "attn_qkv"},
          {"attn.proj", "attn_out"},
          {"norm1", "ln1"},
          {"norm2", "ln2"},
          {"mlp.linear_fc1", "ffn_up"},
          {"mlp.linear_fc2", "ffn_down"},
          {"linear_fc", "fc"}};
}

class WithTower final : public Checkpoint {
 public:
  WithTower(std::unique_ptr<Checkpoint> model, const std::shared_ptr<const File>& file, std::vector<int> taps)
      : model_(std::move(model)),
        tower_(renamed(verbatim_checkpoint(file), stored_names())),
        file_(file),
        taps_(std::move(taps)) {}

  Matrix matrix(const std::string& module, const MatrixSpec& spec) override {
    if (module.ends_with("patch_embed.proj")) return patch_kernel(module, spec);
    return holder_of(module).matrix(deepstack_name(module, taps_), spec);
  }

  std::vector<float> vector(const std::string& tensor, const VectorSpec& spec) override {
    return holder_of(tensor).vector(deepstack_name(tensor, taps_), spec);
  }

  bool has_matrix(const std::string& module) const override { return holder_of(module).has_matrix(module); }
  std::optional<float> scale(const std::string& tensor) override { return holder_of(tensor).scale(tensor); }
  void skip(const std::string& name) override { holder_of(name).skip(name); }

  void finish() const override {
    model_->finish();
    tower_->finish();
  }

 private:
  Checkpoint& holder_of(const std::string& name) const { return name.starts_with(kTower) ? *tower_ : *model_; }

  // The converter took its two frames apart, from between the channel and the pixel.
  Matrix patch_kernel(const std::string& module, const MatrixSpec& spec) {
    constexpr int kChannels = 3;
    const int area = spec.cols / kChannels / 2;
    const VectorSpec each{{spec.rows, kChannels, area}};
    const std::array frames{tower_->vector(module + ".weight", each), tower_->vector(module + ".weight.1", each)};
    if (spec.cols != 2 * kChannels * area)
      file_->refuse("v.patch_embd", "has two frames, and the config another number");
    std::vector<float> values;
    for (size_t first = 0; first < frames[0].size(); first += area) {
      for (const std::vector<float>& frame : frames) values.insert(values.end(), &frame[first], &frame[first] + area);
    }
    return float_matrix(module, std::move(values), spec.cols);
  }

  std::unique_ptr<Checkpoint> model_, tower_;
  std::shared_ptr<const File> file_;
  std::vector<int> taps_;
};

// A split model usually lies in a folder below its projector.
std::vector<std::string> candidates_for(const fs::path& model) {
  std::vector<fs::path> folders{absolute(model).parent_path()};
  if (part_names(model).size() > 1) folders.push_back(folders.front().parent_path());
  std::set<std::string> names;
  for (const fs::path& folder : folders) {
    std::error_code unreadable;
    for (const fs::path& file : fs::directory_iterator(folder, unreadable)) names.insert(file);
  }
  return projector_names(names);
}

bool has_tower(const File& model) {
  const std::string_view family = Metadata(model).architecture();
  return family.starts_with("qwen3vl") || family.starts_with("qwen35");
}

}  // namespace

bool takes_projector(const fs::path& model) try { return has_tower(File(model)); } catch (const Error&) {
  return false;  // loading it will say why
}

Projector::Projector(std::shared_ptr<const File> model, std::shared_ptr<const File> file)
    : model_(std::move(model)), file_(std::move(file)) {
  const int layers = std::min(file_->integer("clip.vision.block_count", 0), Config::kMaxCount);
  for (int layer = 0; layer < layers; ++layer) {
    if (file_->tensors().contains(sluice::format("v.deepstack.{}.fc1.weight", layer))) taps_.push_back(layer);
  }
}

bool Projector::fits() const {
  const Metadata model(*model_);
  return file_->has("clip.projector_type") && file_->text("clip.projector_type") == "qwen3vl_merger" &&
         file_->integer("clip.vision.projection_dim") == model.integer("embedding_length") &&
         std::ssize(taps_) == model.integer("n_deepstack_layers", 0);
}

bool Projector::is_namesake() const {
  constexpr std::string_view kKey = "general.name";
  return model_->has(kKey) && file_->has(kKey) && model_->text(kKey) == file_->text(kKey);
}

std::optional<Projector> Projector::find(const std::shared_ptr<const File>& model) {
  std::optional<Projector> best;
  if (!has_tower(*model)) return best;
  for (const std::string& name : candidates_for(model->name())) {
    try {
      const Projector candidate(model, std::make_shared<const File>(name));
      if (candidate.fits() && (!best || (candidate.is_namesake() && !best->is_namesake()))) best = candidate;
    } catch (const Error& error) {
      log::warning("A projector is passed over: {}", error.what());
    }
  }
  if (best) log::info("The vision tower comes from {}", best->file_->name());
  return best;
}

std::string Projector::config_json() const {
  const auto setting = [&](const std::string& key) { return file_->integer("clip.vision." + key); };
  const auto positions = file_->tensors().find("v.position_embd.weight");
  if (positions == file_->tensors().end()) file_->refuse("v.position_embd.weight", "is missing");
  Json config{{"vision_config",
               {{"depth", setting("block_count")},
                {"hidden_size", setting("embedding_length")},
                {"intermediate_size", setting("feed_forward_length")},
                {"num_heads", setting("attention.head_count")},
                {"out_hidden_size", setting("projection_dim")},
                {"patch_size", setting("patch_size")},
                {"spatial_merge_size", setting("spatial_merge_size")},
                {"temporal_patch_size", 2},
                {"num_position_embeddings", positions->second.rows},
                {"deepstack_visual_indexes", taps_}}}};
  if (const std::string key = Metadata(*model_).key("rope.dimension_sections"); model_->has(key)) {
    std::vector<int> sections = model_->integers(key);
    sections.resize(3);  // the fourth is for other families
    config["mrope_section"] = sections;
  }
  if (model_->has("tokenizer.ggml.tokens")) {
    const std::vector<std::string_view> tokens = model_->texts("tokenizer.ggml.tokens");
    config["image_token_id"] = std::ranges::find(tokens, "<|image_pad|>") - tokens.begin();
  }
  return to_text(config);
}

Config Projector::preprocessing() const {
  const Json settings{{"image_mean", file_->numbers("clip.vision.image_mean")},
                      {"image_std", file_->numbers("clip.vision.image_std")}};
  return Config::parse(to_text(settings), file_->name());
}

std::unique_ptr<Checkpoint> Projector::added_to(std::unique_ptr<Checkpoint> weights) const {
  return std::make_unique<WithTower>(std::move(weights), file_, taps_);
}

}  // namespace sluice::gguf
