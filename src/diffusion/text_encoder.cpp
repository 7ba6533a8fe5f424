#include "diffusion/text_encoder.h"

#include <algorithm>

#include "image/picture.h"
#include "models/conditioner.h"

namespace sluice::diffusion {
namespace {

constexpr int kLayers = 50;
constexpr size_t kMostTokens = 8192, kMostBytes = 16 * kMostTokens;

Model load(const Release& release, const Config& config) {
  if (config.texts("architectures") != std::vector<std::string>{"Qwen3VLForConditionalGeneration"}) {
    config.refuse("architectures", "the text encoder must be Qwen3VLForConditionalGeneration");
  }
  const bool dummy = release.dummy() && !release.is_single_file("text_encoder");
  return load_conditioner(config, release.weights("text_encoder", config),
                          dummy ? LoadFormat::dummy : LoadFormat::safetensors, kLayers, release.files("processor"));
}

std::shared_ptr<const float> features_of(const image::Picture& picture, const Tower& tower, const Runner& runner) {
  const image::Bitmap& pixels = picture.bitmap();
  const auto blocks = runner.load(tower.blocks, tower.blocks_capacity(picture.tokens()).rows);
  const auto merger = runner.load(tower.merger, tower.merger_capacity(picture.tokens()).rows);
  const auto features =
      std::make_shared<std::vector<float>>(tower.encode(*blocks, *merger, {pixels.height, pixels.width, pixels.bytes}));
  return {features, features->data()};
}

// The rows of a prompt, at the rotary positions that models/tower.h describes.
struct Sequence {
  std::vector<Token> tokens;
  std::vector<RowType> types;
  std::vector<Step::Shift> shifts;
  int position = 0;

  int rows() const { return static_cast<int>(tokens.size()); }

  void add(Token token, RowType type, int y, int x) {
    const int shift = position - rows();
    shifts.push_back({shift, shift + y, shift + x});
    tokens.push_back(token);
    types.push_back(type);
  }

  void add_run(std::span<const Token> run, RowType type) {
    for (const Token token : run) {
      add(token, type, 0, 0);
      ++position;
    }
  }

  void add_grid(Token token, int height, int width) {
    for (int i = 0; i < height * width; ++i) add(token, RowType::video, i / width, i % width);
    position += std::max(height, width);
  }
};

}  // namespace

TextEncoder::TextEncoder(const Release& release) {
  const Config config = release.config("text_encoder", "Qwen3VLForConditionalGeneration");
  model_ = load(release, config);
  const int vocabulary = model_.program.vocab_size();
  const ModelFiles files = release.files("tokenizer");
  if (release.dummy() && !files.has("tokenizer.json")) return;
  tokenizer_.emplace(files.read("tokenizer.json"), files.label("tokenizer.json"));
  if (tokenizer_->size() > vocabulary) {
    fail("{} has {} tokens, and the text encoder only {}", files.label("tokenizer.json"), tokenizer_->size(),
         vocabulary);
  }
  for (const auto& [name, token] : {std::pair{"<|vision_start|>", &image_start_}, {"<|vision_end|>", &image_end_}}) {
    const std::optional<Token> found = tokenizer_->find(name);
    if (!found) fail("{} lacks the token {}, so it is not Qwen3-VL's", files.label("tokenizer.json"), name);
    *token = *found;
  }
}

std::vector<Token> TextEncoder::tokens_of(std::string_view text) const {
  if (tokenizer_) return tokenizer_->encode(text, /*add_special_tokens=*/false);
  std::vector<Token> tokens;
  for (const char byte : text) tokens.push_back(static_cast<uint8_t>(byte) % model_.program.vocab_size());
  return tokens;
}

std::vector<Token> TextEncoder::tokenise(std::string_view prompt) const {
  if (prompt.size() > kMostBytes) reject("prompt", "the prompt may have at most {} tokens", kMostTokens);
  std::vector<Token> tokens;
  try {
    tokens = tokens_of(prompt);
  } catch (const Error& error) {
    reject("prompt", "{}", error.what());
  }
  if (tokens.empty()) reject("prompt", "the prompt is empty");
  if (tokens.size() > kMostTokens) {
    reject("prompt", "the prompt has {} tokens, and may have at most {}", tokens.size(), kMostTokens);
  }
  return tokens;
}

EncodedPrompt TextEncoder::encode(const Runner& runner, std::span<const Token> text,
                                  std::span<const image::Bitmap> keyframes) const {
  Sequence sequence;
  std::vector<Step::Features> features;
  for (const image::Bitmap& keyframe : keyframes) {
    const Tower& tower = model_.tower.value();
    const image::Picture picture(keyframe, {tower.token_side(), tower.min_pixels, tower.max_pixels});
    sequence.add_run(tokens_of(sluice::format("<Picture {}>: ", features.size() + 1)), RowType::text);
    sequence.add_run({&image_start_, 1}, RowType::video);
    features.push_back({sequence.rows(), picture.tokens(), features_of(picture, tower, runner)});
    sequence.add_grid(tower.image_token, picture.rows(), picture.columns());
    sequence.add_run({&image_end_, 1}, RowType::video);
  }
  sequence.add_run(text, RowType::text);

  Step step = whole_step(sequence.rows());
  step.tokens = std::move(sequence.tokens);
  step.shifts = std::move(sequence.shifts);
  step.features = std::move(features);
  return {std::move(sequence.types), runner.run(model_.program, step)};
}

}  // namespace sluice::diffusion
