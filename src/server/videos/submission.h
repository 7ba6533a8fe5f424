#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/http.h"
#include "server/videos/order.h"

namespace sluice::server::videos {

// What a client has asked for.
struct Submission {
  std::string model;
  Order order;
  std::vector<image::Link> links;  // of the frames that the order still lacks
  bool only_last_frame = false;

  void place(std::vector<image::File> frames);
};

// Reads vLLM-Omni's fields from a form, as that and OpenAI's client send it, or from JSON. `seed` is for a request
// without one. Throws BadRequest.
Submission read_submission(const http::Request& request, uint64_t seed);

}  // namespace sluice::server::videos
