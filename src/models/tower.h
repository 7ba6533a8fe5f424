#pragma once

#include <array>
#include <span>
#include <vector>

#include "runtime/backend.h"

namespace sluice {

// Turns an image into Step::Features for the language model. Its two programs run on executors of their own.
//
// A prompt holds `image_token` once for each square of `token_side` pixels, row by row. In a grid of h by w tokens
// that starts at rotary position s, the token at (y, x) lies at (s, s + y, s + x), and the text after it resumes at
// s + max(h, w). Step::shifts says how far that is from each row's place in the cache.
struct Tower {
  struct Image {
    int height = 0, width = 0;     // multiples of token_side()
    std::span<const uint8_t> rgb;  // [height, width, 3]
  };

  Program blocks;  // a row for each patch
  Program merger;  // a row for each token

  Token image_token = 0;
  int64_t min_pixels = 0, max_pixels = 0;  // between which the checkpoint wants an image's area

  int patch_side = 0;  // in pixels
  int merge = 0;       // patches along a token's side
  int frames = 0;      // of a patch; a still image fills them all
  std::array<float, 3> mean{}, deviation{};
  Matrix positions;  // a square grid of embeddings, which is stretched over the image

  int token_side() const { return patch_side * merge; }

  // For images of up to this many tokens.
  Capacity blocks_capacity(int tokens) const;
  Capacity merger_capacity(int tokens) const;

  // [tokens, the language model's Program::feature_width]. It waits for both executors, which must be idle.
  std::vector<float> encode(Executor& on_blocks, Executor& on_merger, const Image& image) const;
};

}  // namespace sluice
