#pragma once

#include <span>
#include <string>
#include <string_view>

#include "image/bitmap.h"

// What decode() is made of.
namespace sluice::image {

struct Decoded {
  Bitmap bitmap;     // as it is stored
  std::string exif;  // or empty
};

constexpr std::string_view kExifMark{"Exif\0\0", 6};

Decoded decode_jpeg(std::string_view file);
Decoded decode_png(std::string_view file);
Decoded decode_webp(std::string_view file);

// Throws Error beyond kMaxFilePixels or kMaxAspectRatio.
void check_size(int64_t width, int64_t height);

Bitmap over_white(std::span<const uint8_t> rgba, int width, int height);

// value / 255, rounded.
constexpr uint8_t unscale(int value) { return static_cast<uint8_t>((value + 127) / 255); }

}  // namespace sluice::image
