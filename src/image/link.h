#pragma once

#include <string>

#include "base/error.h"

namespace sluice::image {

// An image as a request names it.
struct Link {
  std::string url;
  std::string field;  // where it stands in the request
};

// An image that is not decoded yet.
struct File {
  std::string field;
  std::string bytes;
};

[[noreturn]] inline void refuse_image(const std::string& field, const Error& cause) {
  reject(field, "{} cannot be used as an image: {}", field, cause.what());
}

}  // namespace sluice::image
