#pragma once

#include <string>
#include <string_view>

#include "image/bitmap.h"

namespace sluice::image {

// The sizes that a model takes, as transformers' Qwen2VLImageProcessor has them.
struct Bounds {
  int token_side = 0;  // a token stands for a square of this many pixels a side
  int64_t min_pixels = 0;
  int64_t max_pixels = 0;

  // With the limits of a JSON object such as {"max_pixels": 1048576}, which errors call `name`. It may be empty.
  Bounds overridden(std::string_view json, const std::string& name) const;

  int most_tokens() const;
};

// An image at the size at which a model sees it.
class Picture {
 public:
  // Throws Error if it is too narrow.
  Picture(Bitmap bitmap, const Bounds& bounds, std::string_view salt = {});

  const Bitmap& bitmap() const { return bitmap_; }
  int64_t bytes() const { return std::ssize(bitmap_.bytes); }

  int columns() const { return bitmap_.width / token_side_; }
  int rows() const { return bitmap_.height / token_side_; }
  int tokens() const { return columns() * rows(); }

  // Equal only for equal salts and pixels, in whatever file those came.
  const std::string& digest() const { return digest_; }

 private:
  int token_side_;
  Bitmap bitmap_;
  std::string digest_;
};

std::string sha256(std::string_view bytes);

}  // namespace sluice::image
