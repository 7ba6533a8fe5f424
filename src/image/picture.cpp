#include "image/picture.h"

#include <openssl/sha.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "image/decode.h"
#include "image/resize.h"

namespace sluice::image {
namespace {

// The reference's smart_resize: multiples of a token's side, within the limits, in nearly the same proportions.
Bitmap fit(Bitmap bitmap, const Bounds& bounds) {
  const double width = bitmap.width, height = bitmap.height, side = bounds.token_side;
  const auto least = static_cast<double>(bounds.min_pixels), most = static_cast<double>(bounds.max_pixels);
  const double rounded = std::nearbyint(width / side) * std::nearbyint(height / side) * side * side;
  const auto fitted = [&](double length) {
    double tokens = std::nearbyint(length / side);
    if (rounded > most) {
      tokens = std::max(1.0, std::floor(length / std::sqrt(width * height / most) / side));
    } else if (rounded < least) {
      tokens = std::ceil(length * std::sqrt(least / (width * height)) / side);
    }
    return static_cast<int>(tokens * side);
  };
  return resize(std::move(bitmap), fitted(width), fitted(height));
}

}  // namespace

Bounds Bounds::overridden(std::string_view json, const std::string& name) const {
  if (json.empty()) return *this;
  const Json settings = parse_json(json, name);
  if (!settings.is_object()) fail("{} must be a JSON object", name);
  for (const auto& entry : settings.items()) {
    if (entry.key() == "min_pixels" || entry.key() == "max_pixels" || entry.key() == "size") continue;
    fail("{} cannot set '{:.64}'. It takes: min_pixels, max_pixels, size", name, entry.key());
  }
  Bounds changed = *this;
  const auto read = [&](const Json& holder, const char* key, int64_t& limit) {
    if (!holder.contains(key) || holder[key].is_null()) return;
    if (!holder[key].is_number_integer() || holder[key] < 1 || holder[key] > kMaxFilePixels) {
      fail("{}: {} must be a whole number from 1 to {}", name, key, kMaxFilePixels);
    }
    limit = holder[key].get<int64_t>();
  };
  const Json size = settings.value("size", Json());
  read(size, "shortest_edge", changed.min_pixels);
  read(size, "longest_edge", changed.max_pixels);
  read(settings, "min_pixels", changed.min_pixels);
  read(settings, "max_pixels", changed.max_pixels);
  changed.min_pixels = std::min(changed.min_pixels, changed.max_pixels);
  return changed;
}

// Rounding up to whole tokens can pass max_pixels, by most for the narrowest image.
int Bounds::most_tokens() const {
  const double token_pixels = static_cast<double>(token_side) * token_side;
  const auto longest_side = [&](int64_t pixels) {
    return std::sqrt(kMaxAspectRatio * static_cast<double>(pixels) / token_pixels);
  };
  const double enlarged = static_cast<double>(min_pixels) / token_pixels + 1.01 * longest_side(min_pixels) + 1;
  return static_cast<int>(
      std::max({static_cast<double>(max_pixels) / token_pixels, longest_side(max_pixels), enlarged}));
}

Picture::Picture(Bitmap bitmap, const Bounds& bounds, std::string_view salt)
    : token_side_(bounds.token_side),
      bitmap_(fit(std::move(bitmap), bounds)),
      digest_(sha256({reinterpret_cast<const char*>(bitmap_.bytes.data()), bitmap_.bytes.size()}) + sha256(salt) +
              std::to_string(columns())) {}

std::string sha256(std::string_view bytes) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), reinterpret_cast<uint8_t*>(digest.data()));
  return digest;
}

}  // namespace sluice::image
