#pragma once

#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "checkpoint/gguf/metadata.h"
#include "checkpoint/gguf/names.h"

namespace sluice::gguf {

// A value of general.architecture.
struct Architecture {
  std::string_view name, hugging_face;
  void (*complete)(const Metadata& metadata, Json& config) = nullptr;  // what the usual translation leaves open
  const Names* names = &kUsualNames;
  bool pairs_rotary_rows = false, centres_norms = false, tiles_value_heads = false;  // see Change
  std::vector<std::string_view> endings;  // tokens that end a reply, besides the usual ones
};

// Throws Error if Sluice lacks it.
const Architecture& architecture_of(const File& file);

}  // namespace sluice::gguf
