#pragma once

#include <string_view>
#include <vector>

#include "checkpoint/gguf/file.h"

namespace sluice::gguf {

// The tokens of a file, by id.
struct Vocabulary {
  enum Kind { normal = 1, unknown, control, user_defined, unused };

  explicit Vocabulary(const File& file);

  // The id at tokenizer.ggml.`role`_token_id, if there is one.
  std::optional<Token> id_of(std::string_view role) const;

  const File& file;
  std::vector<std::string_view> tokens;
  std::vector<int> kinds;
};

}  // namespace sluice::gguf
