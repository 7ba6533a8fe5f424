#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "engine/request.h"

namespace sluice {

// What the vision tower makes of a picture. The rest may be read once it is `done`.
struct EncodedImage {
  std::atomic<bool> done = false;
  std::vector<float> features;  // [tokens, Program::feature_width]
  std::string error;
};

// Does not wait. The work may be dropped once nobody holds its result.
using Encode = std::function<std::shared_ptr<const EncodedImage>(const std::shared_ptr<const image::Picture>&)>;

// Gives the rows of a sequence with images their features and rotary positions, by the rule in models/tower.h.
class ImageRows {
 public:
  ImageRows() = default;
  explicit ImageRows(const std::vector<PlacedImage>& images);

  bool empty() const { return images_.empty(); }

  // Asks for the encodings that the rows from `position` on need, and returns whether all are done.
  bool prepare(int position, const Encode& encode);

  // Of those encodings; empty if none has failed.
  std::string error() const;

  // Describes the step's last `rows` rows, which begin at `position`, and lets go of the encodings that they finish.
  void annotate(Step& step, int position, int rows);

 private:
  struct Image : PlacedImage {
    int shift_after = 0;  // of the text that follows
    std::shared_ptr<const EncodedImage> encoding;
  };

  Step::Shift shift_at(int position) const;

  std::vector<Image> images_;
};

}  // namespace sluice
