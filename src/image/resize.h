#pragma once

#include <cstddef>

#include "image/bitmap.h"

namespace sluice::image {

// Bicubic with antialiasing, rounded as torchvision rounds bytes on a CPU: in fixed point, across and then down.
Bitmap resize(Bitmap source, int width, int height);

}  // namespace sluice::image
