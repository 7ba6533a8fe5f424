#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "diffusion/pipeline.h"
#include "image/link.h"

namespace sluice::server::videos {

// A request for a video. Its frames are still files, since it may wait long and pixels take far more memory.
struct Order {
  diffusion::Request request;
  std::optional<image::File> first_frame, last_frame;

  // All three throw BadRequest.
  diffusion::Request decoded() const;
  void set_size(const std::string& field, std::string_view text);          // 1344x768
  void set_aspect_ratio(const std::string& field, std::string_view text);  // 16:9
};

}  // namespace sluice::server::videos
