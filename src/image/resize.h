#pragma once

#include <cstddef>

#include "image/bitmap.h"

namespace sluice::image {

enum class Kernel : uint8_t {
  bicubic,  // rounded as torchvision rounds bytes on a CPU
  lanczos,  // rounded as Pillow does
};

// With antialiasing, in fixed point, across and then down.
Bitmap resize(Bitmap source, int width, int height, Kernel kernel = Kernel::bicubic);

}  // namespace sluice::image
