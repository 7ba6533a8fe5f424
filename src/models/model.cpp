#include "models/model.h"

#include <algorithm>

#include "base/error.h"
#include "models/family.h"
#include "nn/attention.h"
#include "nn/drafters.h"

namespace sluice {
namespace {

models::Family find_family(const Config& config) {
  const std::vector<std::string> named = config.texts("architectures");
  std::vector<std::string> supported;
  for (const models::Families& file : models::families()) {
    for (const models::Family& family : file) {
      if (!named.empty() && std::ranges::count(family.architectures, named.front()) > 0) return family;
      supported.insert(supported.end(), family.architectures.begin(), family.architectures.end());
    }
  }
  config.refuse("architectures", "Sluice supports only " + join(supported, ", "));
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

}  // namespace

Model load_model(const std::filesystem::path& path, LoadFormat format, std::string_view overrides,
                 const DrafterOptions& drafter, std::string_view quantization, const Purpose& /*purpose*/) {
  const ModelFiles files(path);
  if (!files.has("config.json")) {
    fail("{} has no config.json; name a GGUF file, or the folder of a model in the Hugging Face format", path.string());
  }
  const Config config = files.config("config.json", overrides);
  const models::Family family = find_family(config);
  const auto checkpoint =
      renamed(open_checkpoint(files, config, {format == LoadFormat::dummy, quantization}), family.renames);
  Model model{.architecture = config.texts("architectures").front(),
              .program = family.record(Weights(*checkpoint), config),
              .max_positions = nn::served_positions(text_config(config))};
  const Weights mtp = Weights(*checkpoint) / "mtp";
  if (!drafter.dflash.empty()) {
    add_dflash(model.program, drafter.dflash, format);
  } else if (drafter.mtp && family.add_mtp != nullptr && has_mtp(mtp, text_config(config), format)) {
    family.add_mtp(model.program, mtp, text_config(config));
  }
  if (model.program.drafter && !drafter.exact && nn::pays_to_coarsen(model.program)) nn::coarsen_drafter(model.program);
  checkpoint->finish();
  model.eos_tokens = eos_tokens(files, config, model.program.vocab_size());
  return model;
}

}  // namespace sluice
