#pragma once

#include <optional>
#include <string>

#include "models/model.h"

// The values of the flags that say what a model is served for. Each function throws Error.
namespace sluice::cli {

// --pooler-config, such as {"pooling_type": "MEAN"}.
Pooling::Rows parse_pooler_config(const std::string& text);

// --limit-mm-per-prompt, such as {"image": 2, "video": 0}. Empty if it says nothing of images.
std::optional<int> parse_image_limit(const std::string& text);

}  // namespace sluice::cli
