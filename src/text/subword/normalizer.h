#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

namespace sluice::subword {

// The "normalizer" of a tokenizer.json.
class Normalizer {
 public:
  Normalizer() = default;
  explicit Normalizer(const Json& component);

  std::string operator()(std::string_view text) const;

  // Whether kSpaceMark has taken the place of every space.
  bool marks_spaces() const { return marks_spaces_; }

 private:
  std::vector<std::function<std::string(std::string_view)>> steps_;
  bool marks_spaces_ = false;
};

}  // namespace sluice::subword
