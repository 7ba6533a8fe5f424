#pragma once

#include <span>
#include <vector>

#include "base/json_fwd.h"
#include "text/tokenizer.h"

namespace sluice::subword {

// The "post_processor" of a tokenizer.json: the special tokens around one text or two, and the type of each token.
class Framing {
 public:
  Framing() = default;
  explicit Framing(const Json& component);

  // Truncates `texts`, which are one or two, and joins them.
  Encoding frame(std::span<const std::vector<Token>> texts, const EncodeOptions& options) const;

 private:
  struct Part {
    int text = -1;  // its index, or else
    Token special = 0;
    int type = 0;
  };

  static std::vector<Part> read_template(const Json& step, const char* key, int texts);

  std::vector<Part> single_{{.text = 0}}, pair_{{.text = 0}, {.text = 1, .type = 1}};
};

}  // namespace sluice::subword
