#include "server/videos/order.h"

#include <charconv>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "image/decode.h"

namespace sluice::server::videos {
namespace {

std::optional<image::Bitmap> decode(const std::optional<image::File>& file) {
  if (!file) return std::nullopt;
  try {
    return image::decode(file->bytes);
  } catch (const Error& error) {
    image::refuse_image(file->field, error);
  }
}

// 0 unless all of `text` is a positive number.
int positive(std::string_view text) {
  int number = 0;
  const char* end = text.data() + text.size();
  return std::from_chars(text.data(), end, number).ptr == end && number > 0 ? number : 0;
}

std::pair<int, int> read_sides(const std::string& field, std::string_view text, char between, const char* example) {
  const size_t at = text.find(between);
  const int width = positive(text.substr(0, at)), height = at == text.npos ? 0 : positive(text.substr(at + 1));
  if (width == 0 || height == 0) reject(field, "{} must be like {}, not '{:.64}'", field, example, text);
  return {width, height};
}

}  // namespace

diffusion::Request Order::decoded() const {
  diffusion::Request whole = request;
  whole.first_frame = decode(first_frame);
  whole.last_frame = decode(last_frame);
  return whole;
}

void Order::set_size(const std::string& field, std::string_view text) {
  std::tie(request.width, request.height) = read_sides(field, text, 'x', "1344x768");
}

void Order::set_aspect_ratio(const std::string& field, std::string_view text) {
  const auto [width, height] = read_sides(field, text, ':', "16:9");
  request.aspect_ratio = static_cast<double>(width) / height;
}

}  // namespace sluice::server::videos
