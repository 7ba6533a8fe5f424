#include "chat/images.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace sluice::chat {

Images::Images(const Engine& engine, const image::SourceOptions& sources, int most)
    : token_(engine.model().tower.value().image_token),
      bounds_(engine.image_bounds().value()),
      context_(engine.capacity().context),
      most_(most),
      loader_(sources) {}

std::unique_ptr<image::Loader::Pending> Images::load(const Prompt& prompt, std::string_view settings,
                                                     const std::string& cache_salt, std::function<void()> wake) {
  const auto count = std::ssize(prompt.links);
  if (count > most_) {
    reject("messages", "At most {} image(s) may be provided in one prompt (--limit-mm-per-prompt), not {}", most_,
           count);
  }
  if (const auto places = std::ranges::count(prompt.tokens, token_); places != count) {
    reject("messages",
           "the prompt has {} place(s) for {} image(s). Either the chat template leaves one out, or a text spells the "
           "model's image token",
           places, count);
  }
  constexpr const char* kField = "mm_processor_kwargs";
  image::Bounds bounds;
  try {
    bounds = bounds_.overridden(settings, kField);
  } catch (const Error& error) {
    throw BadRequest(kField, error.what());
  }
  if (bounds.max_pixels > bounds_.max_pixels) {
    reject(kField, "{} may not raise max_pixels above the server's {}", kField, bounds_.max_pixels);
  }
  return loader_.load({prompt.links, bounds, context_, cache_salt}, std::move(wake));
}

void Images::place(Prompt& prompt, const image::Pictures& pictures) const {
  std::vector<Token> tokens;
  for (const Token token : prompt.tokens) {
    if (token == token_ && prompt.images.size() < pictures.size()) {
      const PlacedImage image{static_cast<int>(tokens.size()), pictures[prompt.images.size()]};
      tokens.resize(prompt.images.emplace_back(image).end(), token);
    } else {
      tokens.push_back(token);
    }
  }
  if (pictures.size() < prompt.links.size()) {
    refuse_long_prompt("messages", context_,
                       sluice::format("your prompt contains at least {} input tokens", tokens.size()),
                       std::ssize(tokens), context_);
  }
  prompt.tokens = std::move(tokens);
  prompt.links.clear();
}

}  // namespace sluice::chat
