#include "models/model.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/gguf/projector.h"
#include "models/conditioner.h"
#include "models/ends.h"
#include "nn/drafters.h"
#include "nn/rope.h"

namespace sluice {
namespace {

constexpr std::string_view kBare = "Model", kClassifier = "ForSequenceClassification";

models::Family find_family(const Config& config, const std::string& architecture) {
  std::vector<std::string> names{architecture};
  for (const std::string_view suffix : {kBare, kClassifier}) {
    if (!architecture.ends_with(suffix)) continue;
    const std::string stem = architecture.substr(0, architecture.size() - suffix.size());
    names.insert(names.end(), {stem + "ForCausalLM", stem + "LMHeadModel"});
  }
  std::vector<std::string> supported;
  for (const models::Families& file : models::families()) {
    for (const models::Family& family : file) {
      if (std::ranges::find_first_of(names, family.architectures) != names.end()) return family;
      supported.insert(supported.end(), family.architectures.begin(), family.architectures.end());
    }
  }
  config.refuse("architectures", "Sluice supports only " + join(supported, ", "));
}

bool pools(const Purpose& purpose, const ModelFiles& files, std::string_view architecture) {
  if (purpose.task != Purpose::Task::declared) return purpose.task == Purpose::Task::embed;
  const bool bare = architecture.ends_with(kBare) && !architecture.ends_with("LMHeadModel");
  return bare || architecture.ends_with(kClassifier) || files.has("modules.json");
}

int positions_of(const models::Source& source, const models::Trunk& trunk, const ModelFiles& files, bool embeds) {
  const int own = nn::rope_positions(source.text) - trunk.unused_positions;
  if (source.context > own && std::ranges::any_of(source.program.ops, [](const Op& op) {
        const auto* embed = std::get_if<op::Embed>(&op.kind);
        return embed != nullptr && embed->by == op::Embed::By::position;
      })) {
    source.text.refuse("max_position_embeddings",
                       "learned positions cannot serve a longer context; lower --max-model-len");
  }
  if (!embeds || source.context > 0 || !files.has("sentence_bert_config.json")) return own;
  return std::min(own, files.config("sentence_bert_config.json").size("max_seq_length", own));
}

// A window as long as the context frees nothing, and ordinary pages can spill to the host.
void use_window_pages(Program& program, int context) {
  for (Op& op : program.ops) {
    auto* attention = std::get_if<op::Attention>(&op.kind);
    if (attention != nullptr) attention->window_pages = attention->window > 0 && attention->window < context;
  }
}

std::vector<Token> eos_tokens(const ModelFiles& files, const Config& config, int vocab_size) {
  std::vector<Config> holders{config, text_config(config)};
  if (files.has("generation_config.json")) holders.push_back(files.config("generation_config.json"));
  std::vector<Token> tokens;
  for (const Config& holder : holders) {
    for (const Token token : holder.integers("eos_token_id")) {
      if (token >= 0 && token < vocab_size && std::ranges::count(tokens, token) == 0) tokens.push_back(token);
    }
  }
  return tokens;
}

void add_dflash(Program& program, const std::filesystem::path& folder, LoadFormat format) {
  const ModelFiles files(folder);
  if (!files.has("config.json")) fail("{} has no config.json; name the folder of a DFlash drafter", folder.string());
  const Config config = files.config();
  const auto checkpoint = open_checkpoint(files, config, {.dummy = format == LoadFormat::dummy});
  nn::add_dflash(program, Weights(*checkpoint), config);
  checkpoint->finish();
}

// Quantisers often drop the layer and leave the config as it was, so real weights have the last word.
bool has_mtp(const Weights& mtp, const Config& text, LoadFormat format) {
  if (format != LoadFormat::dummy) return (mtp / "fc").has_matrix();
  const std::vector<int> layers = text.integers("mtp_num_hidden_layers");
  return !layers.empty() && layers.front() > 0;
}

Weights tower_of(const Weights& root) {
  return root / ((root / "visual.pos_embed").has_matrix() ? "visual" : "model.visual");
}

bool has_tower(const models::Family& family, const Config& config, const Weights& visual, LoadFormat format) {
  return family.has_tower && config.has("vision_config") &&
         (format == LoadFormat::dummy || (visual / "pos_embed").has_matrix());
}

std::string architecture_of(const Config& config) {
  const std::vector<std::string> named = config.texts("architectures");
  return named.empty() ? "" : named.front();
}

}  // namespace

Model load_conditioner(const Config& config, std::unique_ptr<Checkpoint> weights, LoadFormat format, int layers,
                       const ModelFiles& preprocessing) {
  Model model{.architecture = architecture_of(config)};
  const models::Family family = find_family(config, model.architecture);
  const auto checkpoint = renamed(std::move(weights), family.renames);
  const Weights root(*checkpoint), visual = tower_of(root);
  const models::Source source{.program = model.program,
                              .root = root,
                              .top = config,
                              .text = text_config(config).completed(family.defaults, family.keys),
                              .images = has_tower(family, config, visual, format),
                              .layers = layers};
  const Value state = family.record(source).output.value;
  model.program.ops.push_back({"pool", op::Pool{{state}}});
  if (source.images) model.tower = models::record_tower(source, visual, models::preprocessing_of(preprocessing));
  checkpoint->finish();
  return model;
}

Model load_model(const std::filesystem::path& path, LoadFormat format, std::string_view overrides,
                 const DrafterOptions& drafter, std::string_view quantization, const Purpose& purpose) {
  const ModelFiles files(path);
  if (!files.has("config.json")) {
    fail("{} has no config.json; name a GGUF file, or the folder of a model in the Hugging Face format", path.string());
  }
  Config config = files.config("config.json", overrides);
  Model model{.architecture = architecture_of(config)};
  const models::Family family = find_family(config, model.architecture);
  const bool pooled = pools(purpose, files, model.architecture);
  std::unique_ptr<Checkpoint> weights = open_checkpoint(files, config, {format == LoadFormat::dummy, quantization});
  const auto projector = files.gguf() && purpose.images && family.has_tower && !pooled
                             ? gguf::Projector::find(files.gguf())
                             : std::nullopt;
  if (projector) {
    config = config.completed(projector->config_json(), {});
    weights = projector->added_to(std::move(weights));
  }
  const auto checkpoint = renamed(std::move(weights), family.renames);
  const Weights root(*checkpoint);
  const Weights visual = tower_of(root);
  const models::Source source{.program = model.program,
                              .root = root,
                              .top = config,
                              .text = text_config(config).completed(family.defaults, family.keys),
                              .context = purpose.context,
                              .images = purpose.images && has_tower(family, config, visual, format) && !pooled,
                              .classifies = pooled && model.architecture.ends_with(kClassifier)};
  const models::Trunk trunk = family.record(source);
  if (!source.text.flag("is_causal", true) && (model.program.causal() || (trunk.head && !pooled))) {
    source.text.refuse("is_causal", "only an embedder or classifier with ordinary attention can see later tokens");
  }
  if (trunk.head && !pooled) {
    (*trunk.head)(trunk.output);
  } else if (purpose.task == Purpose::Task::generate) {
    config.refuse("architectures", "an encoder cannot generate text; serve it with --runner pooling");
  } else {
    model.pooling = models::record_pooling(source, trunk, files, format, purpose.pooling);
  }
  model.max_positions = positions_of(source, trunk, files, model.pooling.has_value());
  use_window_pages(model.program, purpose.context > 0 ? purpose.context : model.max_positions);
  if (source.images) {
    const Config preprocessing = projector ? projector->preprocessing() : models::preprocessing_of(files);
    model.tower = models::record_tower(source, visual, preprocessing);
  }
  if (family.has_tower && !source.images) visual.skip();

  const Weights mtp = root / "mtp";
  if (!drafter.dflash.empty()) {
    if (model.pooling) fail("a model that makes vectors has no use for a drafter; drop --speculative-config");
    add_dflash(model.program, drafter.dflash, format);
  } else if (drafter.mtp && !model.pooling && family.add_mtp != nullptr && has_mtp(mtp, source.text, format)) {
    family.add_mtp(model.program, mtp, source.text);
  }
  if (model.program.drafter && !drafter.exact && nn::pays_to_coarsen(model.program)) nn::coarsen_drafter(model.program);
  checkpoint->finish();
  model.eos_tokens = eos_tokens(files, config, model.program.vocab_size());
  return model;
}

}  // namespace sluice
