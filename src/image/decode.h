#pragma once

#include <string_view>

#include "image/bitmap.h"

namespace sluice::image {

constexpr int64_t kMaxFilePixels = int64_t{1} << 26;
constexpr int kMaxAspectRatio = 200;

// A PNG, JPEG or WebP file as a viewer shows it on a white page: upright, and the first frame if it has several. As in
// Pillow, colour profiles and gamma are not applied. Throws Error, before any large allocation if the size is at fault.
Bitmap decode(std::string_view file);

}  // namespace sluice::image
