#pragma once

#include <string>

namespace sluice::image {

// An image as a request names it.
struct Link {
  std::string url;
  std::string field;  // where it stands in the request
};

}  // namespace sluice::image
