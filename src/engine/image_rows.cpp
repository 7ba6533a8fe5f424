#include "engine/image_rows.h"

#include <algorithm>

namespace sluice {

ImageRows::ImageRows(const std::vector<PlacedImage>& images) {
  int shift = 0;
  for (const PlacedImage& image : images) {
    shift += std::max(image.picture->rows(), image.picture->columns()) - image.picture->tokens();
    images_.push_back({image, shift});
  }
}

bool ImageRows::prepare(int position, const Encode& encode) {
  bool done = true;
  for (Image& image : images_) {
    if (image.end() <= position) {
      image.encoding = nullptr;
      continue;
    }
    if (!image.encoding) image.encoding = encode(image.picture);
    done = done && image.encoding->done;
  }
  return done;
}

std::string ImageRows::error() const {
  for (const Image& image : images_) {
    if (image.encoding && image.encoding->done && !image.encoding->error.empty()) return image.encoding->error;
  }
  return {};
}

void ImageRows::annotate(Step& step, int position, int rows) {
  if (empty()) return;
  const int first_row = static_cast<int>(step.tokens.size()) - rows;
  step.shifts.resize(first_row);
  for (int row = 0; row < rows; ++row) step.shifts.push_back(shift_at(position + row));
  for (Image& image : images_) {
    const int begin = std::max(position, image.position), end = std::min(position + rows, image.end());
    if (begin < end) {
      const std::vector<float>& features = image.encoding->features;
      const size_t width = features.size() / image.picture->tokens();
      step.features.push_back(
          {first_row + begin - position, end - begin, {image.encoding, &features[(begin - image.position) * width]}});
    }
    if (end == image.end()) image.encoding = nullptr;
  }
}

Step::Shift ImageRows::shift_at(int position) const {
  const auto next = std::ranges::upper_bound(images_, position, {}, &Image::end);
  const int text = next == images_.begin() ? 0 : std::prev(next)->shift_after;
  if (next == images_.end() || position < next->position) return {text, text, text};
  const int index = position - next->position, columns = next->picture->columns();
  return {text - index, text - index + index / columns, text - index + index % columns};
}

}  // namespace sluice
