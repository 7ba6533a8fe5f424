#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/pooling.h"
#include "models/tower.h"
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

// What a model is loaded for.
struct Purpose {
  // `declared` is to embed if the folder has a sentence-transformers modules.json, or else what its architecture does.
  enum class Task { declared, generate, embed };

  Task task = Task::declared;
  std::optional<Pooling::Rows> pooling;  // in place of the checkpoint's
  bool images = false;                   // with its vision tower, if it has one that Sluice implements
  int context = 0;  // the longest that will be served, or 0 for the model's own. LongRoPE depends on it.
};

struct Model {
  std::string architecture;
  Program program;
  int max_positions = 0;
  std::vector<Token> eos_tokens;   // of config.json and generation_config.json
  std::optional<Pooling> pooling;  // if the program ends with a Pool
  std::optional<Tower> tower;
};

// Records the model in a folder or a GGUF file. Weights are mapped and checked against the config, but not read.
// `overrides` changes config.json, as Config describes, and `quantization` is the value of --quantization.
Model load_model(const std::filesystem::path& path, LoadFormat format, std::string_view overrides = {},
                 const DrafterOptions& drafter = {}, std::string_view quantization = {}, const Purpose& purpose = {});

}  // namespace sluice
