#include "cli/purpose_flags.h"

#include "base/error.h"
#include "base/json.h"
#include "cli/values.h"

namespace sluice::cli {

Pooling::Rows parse_pooler_config(const std::string& text) {
  const Json config = parse_json(text, "--pooler-config");
  if (config.size() == 1 && (config.contains("pooling_type") || config.contains("seq_pooling_type"))) {
    if (config.front() == "CLS") return Pooling::Rows::first;
    if (config.front() == "MEAN") return Pooling::Rows::mean;
    if (config.front() == "LAST") return Pooling::Rows::last;
  }
  fail("--pooler-config takes only a pooling_type of CLS, MEAN or LAST; requests can set use_activation");
}

std::optional<int> parse_image_limit(const std::string& text) {
  constexpr const char* kFlag = "--limit-mm-per-prompt";
  const Json limits = parse_json(text, kFlag);
  if (!limits.is_object()) fail("{} must be a JSON object", kFlag);
  const Json image = limits.value("image", Json());
  const Json count = image.is_object() ? image.value("count", Json()) : image;
  if (count.is_null()) return std::nullopt;
  return static_cast<int>(parse_count(kFlag, to_text(count), {.least = 0}));
}

}  // namespace sluice::cli
