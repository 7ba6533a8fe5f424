#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "diffusion/packing.h"
#include "diffusion/release.h"
#include "diffusion/runner.h"
#include "models/model.h"
#include "text/tokenizer.h"

namespace sluice::diffusion {

struct EncodedPrompt {
  std::vector<RowType> types;
  std::vector<float> rows;
};

// Qwen3-VL up to its 50th layer. It reads the keyframes, each under a label, and then the text, without a template.
class TextEncoder {
 public:
  explicit TextEncoder(const Release& release);

  int width() const { return model_.program.pooled_width(); }
  bool reads_images() const { return model_.tower.has_value(); }
  int64_t bytes(const Runner& runner, int rows) const { return runner.bytes(model_.program, rows); }

  // Throws BadRequest if it is empty, too long or not UTF-8.
  std::vector<Token> tokenise(std::string_view prompt) const;

  EncodedPrompt encode(const Runner& runner, std::span<const Token> text,
                       std::span<const image::Bitmap> keyframes) const;

 private:
  std::vector<Token> tokens_of(std::string_view text) const;

  Model model_;
  std::optional<Tokenizer> tokenizer_;  // dummy weights need none, and then bytes stand for tokens
  Token image_start_ = 0, image_end_ = 0;
};

}  // namespace sluice::diffusion
