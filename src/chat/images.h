#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "chat/text_model.h"
#include "engine/engine.h"
#include "image/loader.h"

namespace sluice::chat {

// Completes prompts that have links to images. Safe to share between threads.
class Images {
 public:
  // The engine must take images. `most` is for one prompt.
  Images(const Engine& engine, const image::SourceOptions& sources, int most);

  // `settings` are the request's mm_processor_kwargs, or empty. Throws BadRequest or image::NoRoom.
  std::unique_ptr<image::Loader::Pending> load(const Prompt& prompt, std::string_view settings,
                                               const std::string& cache_salt, std::function<void()> wake);

  // Puts the pictures in place of their links. Throws BadRequest.
  void place(Prompt& prompt, const image::Pictures& pictures) const;

 private:
  Token token_;
  image::Bounds bounds_;
  int context_, most_;
  image::Loader loader_;
};

}  // namespace sluice::chat
