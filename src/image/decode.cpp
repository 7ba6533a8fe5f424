#include "image/decode.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "base/error.h"
#include "image/codecs.h"

// Stands for `stderr` in libjpeg and libpng; see CMakeLists.txt.
FILE* sluice_codec_stderr = stderr;

namespace sluice::image {
namespace {

constexpr int kUpright = 1;

// Tag 0x0112 in the first directory of a TIFF structure (Exif 2.3, section 4.6.4). Viewers ignore a damaged one.
int orientation_of(std::string_view exif) {
  if (exif.starts_with(kExifMark)) exif.remove_prefix(kExifMark.size());
  const bool little_endian = exif.starts_with("II");
  const auto read = [&](size_t offset, size_t size) {
    size_t value = 0;
    for (size_t i = 0; i < size && offset + size <= exif.size(); ++i) {
      value = value << 8 | static_cast<uint8_t>(exif[offset + (little_endian ? size - 1 - i : i)]);
    }
    return value;
  };
  constexpr size_t kOrientationTag = 0x0112, kEntryBytes = 12, kLongType = 4;
  const size_t directory = read(4, 4);
  for (size_t i = 0; i < read(directory, 2); ++i) {
    const size_t entry = directory + 2 + i * kEntryBytes;
    if (read(entry, 2) != kOrientationTag) continue;
    const size_t value = read(entry + 8, read(entry + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : kUpright;
  }
  return kUpright;
}

Bitmap set_upright(Bitmap stored, int orientation) {
  if (orientation == kUpright) return stored;
  const bool transposed = orientation >= 5;
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Bitmap shown{transposed ? stored.height : stored.width, transposed ? stored.width : stored.height};
  for (int y = 0; y < stored.height; ++y) {
    const int down = from_bottom ? stored.height - 1 - y : y;
    for (int x = 0; x < stored.width; ++x) {
      const int across = from_right ? stored.width - 1 - x : x;
      std::copy_n(stored.at(x, y), kChannels, transposed ? shown.at(down, across) : shown.at(across, down));
    }
  }
  return shown;
}

Decoded decode_by_signature(std::string_view file) {
  if (file.starts_with("\x89PNG\r\n\x1a\n")) return decode_png(file);
  if (file.starts_with("\xff\xd8\xff")) return decode_jpeg(file);
  if (file.starts_with("RIFF") && file.size() >= 12 && file.substr(8, 4) == "WEBP") return decode_webp(file);
  fail("it is not a PNG, JPEG or WebP file");
}

}  // namespace

void check_size(int64_t width, int64_t height) {
  if (width * height > kMaxFilePixels) fail("it has {} x {} pixels; the limit is {}", width, height, kMaxFilePixels);
  if (std::max(width, height) > kMaxAspectRatio * std::min(width, height))
    fail("it has {} x {} pixels, and one side may be at most {} times the other", width, height, kMaxAspectRatio);
}

Bitmap over_white(std::span<const uint8_t> rgba, int width, int height) {
  Bitmap bitmap{width, height};
  uint8_t* out = bitmap.bytes.data();
  for (size_t pixel = 0; pixel < rgba.size(); pixel += 4) {
    const int alpha = rgba[pixel + 3];
    for (int channel = 0; channel < kChannels; ++channel) {
      *out++ = unscale(rgba[pixel + channel] * alpha + 255 * (255 - alpha));
    }
  }
  return bitmap;
}

Bitmap decode(std::string_view file) {
  Decoded decoded = decode_by_signature(file);
  return set_upright(std::move(decoded.bitmap), orientation_of(decoded.exif));
}

}  // namespace sluice::image
