#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/program.h"

namespace sluice {

enum class LoadFormat {
  safetensors,
  dummy,  // synthetic weights in the shapes and formats that config.json describes
};

struct Model {
  std::string architecture;
  Program program;
  int max_positions = 0;
  std::vector<Token> eos_tokens;  // of config.json and generation_config.json
};

// Records the model in `folder`. Weights are mapped and checked against the config, but not read. `overrides` changes
// config.json, as Config describes.
Model load_model(const std::filesystem::path& folder, LoadFormat format, std::string_view overrides = {});

}  // namespace sluice
