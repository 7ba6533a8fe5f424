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

// Which drafter, if any, a program gets.
struct DrafterOptions {
  bool mtp = false;              // the checkpoint's own, if it has one
  std::filesystem::path dflash;  // or the one in this folder
  bool exact = false;            // with its weights as they are stored and a whole head, which is slower
};

struct Model {
  std::string architecture;
  Program program;
  int max_positions = 0;
  std::vector<Token> eos_tokens;  // of config.json and generation_config.json
};

// Records the model in a folder or a GGUF file. Weights are mapped and checked against the config, but not read.
// `overrides` changes config.json, as Config describes, and `quantization` is the value of --quantization.
Model load_model(const std::filesystem::path& path, LoadFormat format, std::string_view overrides = {},
                 const DrafterOptions& drafter = {}, std::string_view quantization = {});

}  // namespace sluice
